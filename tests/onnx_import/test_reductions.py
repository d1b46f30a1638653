import numpy as np
import pytest

import fusile
from tests.oracle import assert_agrees, assert_same, node_model


@pytest.mark.parametrize("kind", ["ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare"])
def test_axes_as_an_attribute_at_any_size(target, rng, kind):
    calls = [{"x": rng.random(dims, np.float32) * 200} for dims in [(2, 3, 4), (1, 2, 37)]]
    engine = assert_agrees(node_model(kind, calls[0], opset=11, axes=[-1, 0], keepdims=0), target, *calls)
    assert engine.variants == 1
    assert target == "ref" or engine.host_steps == []


def test_log_sum_exp_of_infinities(target):
    feeds = {"x": np.float32([[-np.inf, -np.inf], [np.inf, 1], [-np.inf, 1000]])}
    engine = fusile.compile(node_model("ReduceLogSumExp", feeds, opset=13, axes=[1], keepdims=0), target)
    assert_same(engine.run(feeds), [np.float32([-np.inf, np.inf, 1000])])


def test_half_floats_are_summed_in_a_wider_type(target):
    feeds = {"x": np.float16([3000, 4000])}
    assert fusile.compile(node_model("ReduceL2", feeds), target).run(feeds)[0].tolist() == [5000]


@pytest.mark.parametrize("kind", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize(("axis", "last", "dtype"), [(0, 0, np.float32), (-1, 1, np.float32), (1, 0, np.int32)])
def test_ties_go_to_the_first_or_the_last(target, rng, kind, axis, last, dtype):
    calls = [{"x": rng.integers(-2, 2, dims).astype(dtype)} for dims in [(5, 6), (19, 41), (1, 1)]]
    engine = assert_agrees(node_model(kind, calls[0], axis=axis, select_last_index=last), target, *calls)
    assert engine.variants == 1
    assert target == "ref" or engine.host_steps == []


def test_the_first_nan_is_the_maximum(target):
    feeds = {"x": np.float32([9, np.nan, np.inf, np.nan])}
    assert fusile.compile(node_model("ArgMax", feeds), target).run(feeds)[0].tolist() == [1]


def test_an_empty_axis_has_no_maximum(target):
    engine = fusile.compile(node_model("ArgMax", {"x": np.float32([1, 2])}), target)
    with pytest.raises(fusile.FusileError, match="axis 0 is empty"):
        engine.run({"x": np.float32([])})
