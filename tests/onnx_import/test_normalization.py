import numpy as np
import pytest

import fusile
from tests.oracle import assert_compiled_once, assert_same, node_model, run_onnxruntime


@pytest.mark.parametrize(
    ("kind", "vectors", "attributes"),
    [
        ("InstanceNormalization", [6, 6], {}),
        ("GroupNormalization", [6, 6], {"num_groups": 2}),
        ("BatchNormalization", [6] * 4, {"opset": 9}),
        ("RMSNormalization", [4], {"opset": 23, "axis": -2}),
        ("LayerNormalization", [4], {"outputs": 3}),
        ("LpNormalization", [], {"axis": 1, "p": 1}),
        ("MeanVarianceNormalization", [], {"opset": 9, "axes": [1, 2]}),
        ("LRN", [], {"size": 3, "alpha": 0.5, "bias": 2.0}),
    ],
    ids=str,
)
def test_one_variant_serves_all_sizes(target, rng, kind, vectors, attributes):
    calls = [{"x": rng.standard_normal(shape, "f")} for shape in [(2, 6, 5, 4), (1, 6, 1, 4)]]
    weights = {f"v{at}": rng.random(size, "f") + 0.5 for at, size in enumerate(vectors)}
    assert_compiled_once(node_model(kind, calls[0], weights, **attributes), target, *calls)


def test_opset_18_scales_whole_groups(target, rng):
    feeds, scale = {"x": rng.standard_normal((2, 6, 5), "f")}, np.float32([2, -3])
    old = node_model("GroupNormalization", feeds, {"s": scale, "b": scale}, num_groups=2, opset=18)
    new = node_model("GroupNormalization", feeds, {"s": scale.repeat(3), "b": scale.repeat(3)}, num_groups=2)
    assert_same(fusile.compile(old, target).run(feeds), run_onnxruntime(new, feeds))


def test_opset_7_may_normalize_each_place_on_its_own(target, rng):
    feeds, weights = {"x": rng.standard_normal((2, 3, 4), "f")}, {name: rng.random((3, 4), "f") for name in "sbmv"}
    assert_compiled_once(node_model("BatchNormalization", feeds, weights, opset=7, spatial=0), target, feeds)


def test_squares_of_halves_do_not_overflow(target):
    feeds = {"x": np.float16([[3000, -3000]])}
    model = node_model("RMSNormalization", feeds, {"scale": np.float16([1, 2])}, opset=23)
    assert_same(fusile.compile(model, target).run(feeds), [np.float16([[1, -2]])])


def test_an_even_window_of_channels_reaches_further_ahead(target):
    feeds = {"x": np.float32([1, 2, 3]).reshape(1, 3, 1)}
    [y] = fusile.compile(node_model("LRN", feeds, size=2, alpha=2.0, beta=1.0, bias=0.0), target).run(feeds)
    assert_same(y.ravel(), np.float32([1 / 5, 2 / 13, 3 / 9]))


def test_training_outputs_are_refused():
    ones = {name: np.ones(3, "f") for name in "sbmv"}
    model = node_model("BatchNormalization", {"x": np.ones((2, 3), "f")}, ones, outputs=5, opset=9)
    with pytest.raises(fusile.FusileError, match="training"):
        fusile.compile(model, "ref")
