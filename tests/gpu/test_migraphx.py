"""Scripts for MIGraphX that keep their tensors on the GPU."""

import numpy as np
import pytest
import torch

from fusile import FusileError
from fusile.compat import migraphx
from fusile.targets.gpu.codegen.jit import is_interpreting
from tests.compat.test_migraphx import LAYER, Range, arrays, generated, parsed
from tests.oracle import assert_same, run_onnxruntime

PLACE = "cpu" if is_interpreting() else "cuda"


def compiled(**options):
    p = parsed(**options)
    p.compile(migraphx.get_target("gpu"), offload_copy=False)
    return p


@pytest.fixture(scope="module")
def p():
    return compiled(default_dim_value=3)


def assert_right(results, x, gain):
    y, z = run_onnxruntime(LAYER, {"x": np.array(x), "gain": np.array(gain).reshape(())})
    assert_same(arrays(map(migraphx.from_gpu, results)), [y, z.reshape(1)])


def test_a_buffer_for_each_parameter(p):
    host = generated(p)
    assert list(host) == ["x", "gain", "main:#output_0", "main:#output_1"]
    params = {name: migraphx.to_gpu(value) for name, value in host.items()}
    assert {name: value.get_shape() for name, value in params.items()} == p.get_parameter_shapes()
    results = p.run(params)
    migraphx.gpu_sync()
    assert_right(results, host["x"], host["gain"])
    assert_right([params["main:#output_0"], params["main:#output_1"]], host["x"], host["gain"])
    assert migraphx.from_gpu(params["x"]) == host["x"]


def test_pytorchs_tensors_by_address_on_another_stream(p):
    shapes = p.get_parameter_shapes()
    tensors = {name: torch.zeros(s.lens(), device=PLACE) for name, s in shapes.items()}
    params = {name: migraphx.argument_from_pointer(shapes[name], x.data_ptr()) for name, x in tensors.items()}
    migraphx.gpu_sync()
    stream = None if is_interpreting() else torch.cuda.Stream()
    with torch.cuda.stream(stream):
        x, gain = tensors["x"].normal_(generator=torch.Generator(PLACE).manual_seed(0)), tensors["gain"].fill_(2)
    p.run_async(params, stream and stream.cuda_stream, "ihipStream_t")
    with torch.cuda.stream(stream):
        x, gain, *results = (each.cpu().numpy() for each in tensors.values())
    assert_right(results, x, gain)


def test_dynamic_outputs_need_no_buffer(rng):
    p = compiled(default_dyn_dim_value=Range(1, 8))
    assert p.get_parameter_names() == ["x", "gain", "main:#output_1"]
    for sizes in ((2, 5, 32), (4, 1, 32)):
        x, gain = rng.standard_normal(sizes, "float32"), np.float32([3])
        assert_right(p.run_async({"x": torch.from_numpy(x).to(PLACE), "gain": gain}, 0, "ihipStream_t"), x, gain)


def test_a_saved_program_stays_on_the_gpu(p, tmp_path):
    migraphx.save(p, tmp_path / "model.mxr")
    loaded, host = migraphx.load(tmp_path / "model.mxr"), generated(p)
    assert loaded.is_compiled() and loaded.get_parameter_shapes() == p.get_parameter_shapes()
    assert_right(loaded.run({name: migraphx.to_gpu(value) for name, value in host.items()}), host["x"], host["gain"])


@pytest.mark.parametrize("kind", ["bool", "half", "bf16", "int64"])
def test_tensors_go_there_and_back(kind):
    s = migraphx.shape(type=kind, lens=[3, 4], strides=[1, 3])
    assert migraphx.from_gpu(migraphx.to_gpu(values := migraphx.generate_argument(s))) == values
    assert (made := migraphx.allocate_gpu(s)).get_shape() == s and made.tolist() == [0] * 12


def test_mistakes_are_named(p):
    params = {name: migraphx.allocate_gpu(s) for name, s in p.get_parameter_shapes().items()}
    with pytest.raises(FusileError, match="The buffer for an output"):
        p.run(params | {"main:#output_0": params["x"]})
    with pytest.raises(FusileError, match="keeps no tensor of fp8e5m2fnuz_type"):
        migraphx.allocate_gpu(migraphx.shape(type="fp8e5m2fnuz", lens=[2]))
