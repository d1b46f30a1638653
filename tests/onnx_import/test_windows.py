import numpy as np
import pytest

import fusile
from tests.oracle import assert_compiled_once, assert_same, node_model, parse_model


@pytest.fixture
def calls(rng):
    return [{"x": rng.standard_normal(shape, "f")} for shape in [(2, 3, 7, 8), (1, 2, 6, 5)]]


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("MaxPool", {"outputs": 2, "pads": [1, 0, 1, 1], "dilations": [1, 2], "ceil_mode": 1}),
        ("MaxPool", {"outputs": 2, "auto_pad": "SAME_LOWER", "storage_order": 1}),
        ("AveragePool", {"pads": [1, 0, 1, 0], "ceil_mode": 1, "count_include_pad": 1}),
        ("AveragePool", {"pads": [1, 0, 1, 1], "ceil_mode": 1, "dilations": [2, 1]}),
        ("AveragePool", {"pads": [1, 0, 1, 1], "ceil_mode": 1, "dilations": [2, 1], "count_include_pad": 1}),
        ("LpPool", {"p": 3, "ceil_mode": 1}),
    ],
    ids=str,
)
def test_pools_serve_all_sizes(target, calls, kind, attributes):
    assert_compiled_once(node_model(kind, calls[0], kernel_shape=[3, 2], strides=[2, 2], **attributes), target, *calls)


@pytest.mark.parametrize("dilation", [1, 2])
@pytest.mark.parametrize("count_include_pad", [0, 1])
def test_an_unpadded_average_of_ones_is_one(target, dilation, count_include_pad):
    feeds = {"x": np.ones((1, 1, 6), "f")}
    geometry = {"kernel_shape": [3], "strides": [2], "dilations": [dilation], "ceil_mode": 1}
    model = node_model("AveragePool", feeds, count_include_pad=count_include_pad, **geometry)
    assert fusile.compile(model, target).run(feeds)[0].tolist() == [[[1] * (4 - dilation)]]


def test_the_first_of_equal_maxima_is_found_and_never_padding(target):
    feeds = {"x": np.int8([[[-128, -128, 5, 5]]])}
    model = node_model("MaxPool", feeds, outputs=2, kernel_shape=[2], dilations=[2], pads=[1, 1])
    assert fusile.compile(model, target).run(feeds)[1].tolist() == [[[1, 2, 3, 2]]]


def test_unpooling_follows_pooling(target, calls):
    model = parse_model("""g (float[n,c,h,w] x) => (y) {
        maxima, places = MaxPool <kernel_shape=[2, 2], strides=[2, 2]> (x)
        dims = Shape(x)
        y = MaxUnpool <kernel_shape=[2, 2], strides=[2, 2]> (maxima, places, dims)
    }""")
    assert_compiled_once(model, target, *calls)


def test_columns_to_images_of_any_size(target, rng):
    calls = [{"x": rng.standard_normal((2, 12, 4 * rows), "f"), "image": np.int64([2 * rows, 6])} for rows in (2, 3)]
    geometry = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 0]}
    assert_compiled_once(node_model("Col2Im", calls[0], {"block": np.int64([3, 2])}, **geometry), target, *calls)


def test_causal_convolution_in_chunks_equals_the_whole(target, rng):
    x, weights = rng.standard_normal((2, 3, 7), "f"), {"w": rng.standard_normal((3, 1, 3), "f")}
    state, settings = np.zeros((2, 3, 4), "f"), {"outputs": 2, "opset": 29, "dilation": 2, "activation": "silu"}
    whole = fusile.compile(node_model("CausalConvWithState", {"x": x}, weights, **settings), target).run({"x": x})
    model = node_model("CausalConvWithState", {"x": x, "s": state}, weights, inputs=["x", "w", "", "s"], **settings)
    engine, outputs = fusile.compile(model, target), []
    for chunk in np.split(x, [1, 1, 6], axis=2):
        y, state = engine.run({"x": chunk, "s": state})
        outputs.append(y)
    assert_same([np.concatenate(outputs, 2), state], whole)
    assert engine.variants == 1
