import numpy as np
import pytest

import fusile
from tests.oracle import assert_agrees, assert_compiled_once, node_model


@pytest.mark.parametrize(
    ("window", "attributes"),
    [
        ([16], {"strides": [8], "pads": [4, 4]}),
        ([5], {"strides": [3], "pads": [4, 0], "output_padding": [2]}),
        ([2], {"strides": [3], "group": 2}),
        ([3], {"strides": [4], "dilations": [6], "pads": [7, 2]}),
        ([3], {"dilations": [2], "group": 4}),
        ([4, 4], {"strides": [2, 2], "pads": [1, 1, 1, 1], "group": 2}),
        ([3, 3], {"strides": [2, 2], "pads": [1, 1, 1, 1], "output_padding": [1, 1]}),
        ([3, 2], {"strides": [2, 1], "auto_pad": "SAME_LOWER"}),
        ([2, 1, 2], {"strides": [2, 1, 2], "dilations": [1, 1, 3]}),
    ],
    ids=str,
)
def test_one_variant_serves_all_sizes(target, rng, window, attributes):
    group = attributes.get("group", 1)
    weights = {"w": rng.standard_normal((4, 3, *window), "f"), "b": rng.standard_normal(3 * group, "f")}
    calls = [{"x": rng.standard_normal((batch, 4, *[size] * len(window)), "f")} for batch, size in [(2, 5), (1, 1)]]
    assert_compiled_once(node_model("ConvTranspose", calls[0], weights, **attributes), target, *calls)


def test_output_shape_decides_the_padding(target, rng):
    calls = [{"x": rng.standard_normal((1, 2, size), "f")} for size in (4, 5)]
    model = node_model(
        "ConvTranspose", calls[0], {"w": rng.standard_normal((2, 2, 4), "f")}, strides=[2], output_shape=[9]
    )
    assert_compiled_once(model, target, *calls)


def test_weights_may_be_inputs_of_any_size(target, rng):
    calls = [{"x": rng.standard_normal((1, 2, 4), "f"), "w": rng.standard_normal((2, 2, taps), "f")} for taps in (2, 3)]
    assert_agrees(node_model("ConvTranspose", calls[0], strides=[2]), target, *calls)


def test_an_infinity_reaches_only_its_own_window(target):
    feeds = {"x": np.float32([[[np.inf, 1]]])}
    model = node_model("ConvTranspose", feeds, {"w": np.ones((1, 1, 3), "f")}, strides=[2])
    assert fusile.compile(model, target).run(feeds)[0].tolist() == [[[np.inf, np.inf, np.inf, 1, 1]]]


def test_weights_for_other_channels_are_refused():
    model = node_model("ConvTranspose", {"x": np.ones((1, 2, 4), "f")}, {"w": np.ones((3, 1, 2), "f")}, symbolic=False)
    with pytest.raises(fusile.FusileError, match="the input has 2 channels, but the weights take 3"):
        fusile.compile(model, "ref")
