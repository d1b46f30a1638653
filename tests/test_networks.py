from pathlib import Path

import numpy as np
import onnx.parser
import pytest

import fusile
from fusile.tools.perf import measure
from tests.networks import NETWORKS
from tests.oracle import assert_agrees, assert_same, run_onnxruntime
from tests.programs import WIDTHS, compile_for

SIZES = [(1, 17), (3, 8), (2, 33), (1, 1)]
CASES = sorted((Path(__file__).parent / "cases").glob("*.onnxtxt"))


@pytest.mark.parametrize("name", NETWORKS)
def test_one_compile_serves_all_sizes(name, target):
    model, feeds = NETWORKS[name]()
    engine = assert_agrees(model, target, *(feeds(*size) for size in SIZES))
    assert engine.variants == 1
    assert target == "ref" or engine.host_steps == []


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("name", NETWORKS)
def test_fixed_sizes_at_every_vector_width(name, width):
    model, feeds = NETWORKS[name]()
    inputs = feeds(2, 29)
    engine = compile_for(model, WIDTHS[width], shapes={key: value.shape for key, value in inputs.items()})
    assert_same(engine.run(inputs), run_onnxruntime(model, inputs))


def kernels_of(name):
    model, feeds = NETWORKS[name]()
    return [" ".join(each.kernel.operators) for each in measure(fusile.compile(model), feeds(1, 16), runs=1).kernels]


def test_batch_norm_bias_activation_and_residual_cost_no_kernel():
    kernels = [kernel for kernel in kernels_of("resnet") if kernel not in ("contiguous", "layout", "sizes", "convert")]
    assert [kernel.partition(" ")[2] for kernel in kernels if "convolution" in kernel] == [
        "add relu",
        "add relu",
        "add add relu",
        "",
        "add relu",
    ]
    assert len(kernels) == 9  # and a pool, a mean in two steps, and the classifier


def test_an_encoder_needs_no_copies():
    kernels = kernels_of("bert")
    assert "packed_matmul div erf add mul mul" in kernels and "online_attention" in " ".join(kernels)
    assert not {"contiguous", "layout", "add", "mul"} & set(kernels)


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_models_that_other_compilers_got_wrong(path, target):
    model, arrays = onnx.parser.parse_model(path.read_text()), np.load(path.with_suffix(".npz"))
    feeds = {key.removeprefix("in:"): arrays[key] for key in arrays if key.startswith("in:")}
    engine = fusile.compile(model, target)
    for _ in range(2):  # a deviation from a mean magnifies that mean's last bits, hence not 1e-6
        for result, output in zip(engine.run(feeds), model.graph.output, strict=True):
            assert_same(result, arrays[f"out:{output.name}"], 1e-3 if result.dtype == np.float16 else 1e-5)
    assert all(np.array_equal(value, arrays[f"in:{name}"]) for name, value in feeds.items())
