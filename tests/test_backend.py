import numpy as np
import onnx
import pytest

import fusile
from fusile import backend
from tests.oracle import parse_model

MODEL = parse_model("g (float[n] a, float[n] b) => (y, z) { y = Sub(a, b)  z = Neg(a) }")
A, B = np.float32([5, 7]), np.float32([1, 2])


@pytest.mark.parametrize("inputs", [[A, B], {"b": B, "a": A}])
def test_inputs_and_outputs_go_by_place_or_by_name(target, inputs):
    outputs = backend.prepare(MODEL, target=target).run(inputs)
    assert outputs[0].tolist() == outputs["y"].tolist() == [4, 5]


def test_options_reach_the_compiler():
    [z] = backend.Backend.on("ref").run_model(MODEL, [A, B], outputs=["z"], rtol=1)
    assert z.tolist() == [-5, -7]
    with pytest.raises(fusile.FusileError, match="no target 'abacus'"):
        backend.Backend.on("abacus").prepare(MODEL)


def test_run_node(target):
    node = onnx.helper.make_node("Softmax", ["x"], ["y"])
    for options, share in [({}, 0.5), ({"opset_version": 11}, 0.25)]:
        [y] = backend.run_node(node, np.zeros((1, 2, 2), np.float32), target=target, **options)
        assert (y == share).all()


def test_what_is_not_supported():
    assert backend.is_compatible(MODEL)
    assert not backend.is_compatible(parse_model("g (float x) => (y) { y = Frobnicate(x) }"))
    assert not backend.supports_device("CUDA:1")
    with pytest.raises(fusile.FusileError, match="device"):
        backend.prepare(MODEL, "CUDA")
    with pytest.raises(fusile.FusileError, match="not 3 inputs"):
        backend.run_model(MODEL, [A, B, B], target="ref")
