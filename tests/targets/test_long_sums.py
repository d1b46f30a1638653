"""Sums of many terms keep their digits. The right values come from float64, or from Python's integers."""

from fractions import Fraction

import numpy as np
import pytest

import fusile
from tests.oracle import node_model
from tests.programs import program

ROWS = {
    "along memory": ((2, 1 << 20), (1,)),
    "across memory": ((1 << 15, 32), (0,)),
    "short runs": ((1 << 14, 3, 5), (0, 2)),
}


def run(kind, target, x, *weights, symbolic=True, **attributes):
    named = {f"w{index}": weight for index, weight in enumerate(weights)}
    model = node_model(kind, {"x": x}, named, symbolic=symbolic, **attributes)
    return fusile.compile(model, target).run({"x": x})[0]


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("name", ROWS)
def test_a_mean_of_equal_terms_is_that_term(target, name, symbolic):
    dims, axes = ROWS[name]
    mean = run("ReduceMean", target, np.full(dims, 0.1, np.float32), np.int64(axes), symbolic=symbolic)
    np.testing.assert_allclose(mean, 0.1, rtol=1e-6)


def test_a_total_goes_on_growing_past_its_last_whole_number(compiled_once):
    """In float32, 2**24 + 1 is 2**24."""
    count = 1 << 16
    source = program(f"main(x: f32[{count}, 32]):\n return reduce_sum(x, axes=[0])")
    x = np.full((count, 32), 1 / 64, np.float32)
    x[0] = 1 << 24
    np.testing.assert_allclose(compiled_once(source).run({"x": x})[0], (1 << 24) + count / 64, rtol=2e-7)


def test_a_long_sum_keeps_infinities_and_nan(target):
    x = np.ones((5, 20000), np.float32)
    x[1, 7], x[2, 9000], x[3, 7], x[3, 9000], x[4, 100] = np.inf, -np.inf, np.inf, -np.inf, np.nan
    sums = run("ReduceSum", target, x, np.int64([1]), keepdims=0)
    np.testing.assert_array_equal(sums, [20000, np.inf, -np.inf, np.nan, np.nan])


@pytest.mark.parametrize("kind", ["InstanceNormalization", "LayerNormalization", "MeanVarianceNormalization"])
def test_a_variance_survives_a_large_mean(target, kind, rng):
    x = (1000 + rng.integers(0, 8, (1, 1, 768, 768)) / 10).astype(np.float32)
    weights = [] if kind == "MeanVarianceNormalization" else [np.float32([1]), np.float32([0])]
    y = run(kind, target, x, *weights, **({"axis": 1} if kind == "LayerNormalization" else {}))
    exact = x.astype(np.float64)
    np.testing.assert_allclose(y, (exact - exact.mean()) / exact.std(), atol=1e-3)


def test_a_softmax_across_memory_adds_up_to_one(target):
    x = np.full((1 << 15, 32), -2.3, np.float32)
    x[0] = 0
    np.testing.assert_allclose(run("Softmax", target, x, axis=0).sum(0, np.float64), 1, rtol=1e-6)


@pytest.mark.parametrize("window", [(40, 50), (2000, 1)])
def test_a_large_window_averages_equal_terms_to_that_term(target, window):
    x = np.full((1, 3, window[0], window[1] + 9), 0.1, np.float32)
    np.testing.assert_allclose(run("AveragePool", target, x, kernel_shape=window), 0.1, rtol=2e-6)


@pytest.mark.parametrize(("dims", "axis"), [((2, 1 << 18), 1), ((1 << 14, 32), 0)])
def test_running_sums_do_not_drift(target, dims, axis):
    x = np.full(dims, 0.1, np.float32)
    tolerance = 5e-5 if target == "gpu" else 1e-7  # Triton's interpreter scans a block term by term
    np.testing.assert_allclose(run("CumSum", target, x, np.int64(axis)), x.cumsum(axis, np.float64), rtol=tolerance)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_an_integer_mean_is_exact_and_rounds_toward_zero(target, dtype, rng):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    ranges = [(low, high), (high - 1, high), (high, high), (low, low + 1), (max(low, -3), 3), (max(low, -3), 0)]
    x = np.concatenate([rng.integers(*ends, (8, 300), dtype, endpoint=True) for ends in ranges])
    means = run("ReduceMean", target, x, np.int64([1]), keepdims=0)
    assert means.dtype == dtype and means.tolist() == [int(Fraction(sum(row), len(row))) for row in x.tolist()]
