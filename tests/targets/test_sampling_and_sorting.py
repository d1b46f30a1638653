"""The kernels that pool regions, sort and suppress, against `ref` and behind forbidden pages."""

import numpy as np
import pytest

import fusile
from tests.machines import run_fenced
from tests.oracle import assert_same
from tests.programs import compile_for, program, random_feeds
from tests.targets.test_operators import check


def assert_runs_natively(engine, source, feeds, tolerance=0):
    assert_same(run_fenced(engine, feeds)[0], source.evaluate(feeds), tolerance, floor=1)
    assert engine.host_steps == []


def awkward_rows(rng, dims, dtype):
    """Random bits, so floats of any size and NaN; then many ties; then rows that are in order, or constant."""
    size = int(np.prod(dims))
    yield rng.integers(0, 256, size * np.dtype(dtype).itemsize, np.uint8).view(dtype).reshape(dims)
    yield (
        (rng.integers(-3, 4, dims) * rng.choice([-1.0, 1], dims))
        .astype(np.int64 if dtype[0] == "u" else float)
        .astype(dtype)
    )
    yield np.sort(rng.integers(0, 1000, dims).astype(dtype))
    yield np.full(dims, 7, dtype)


@pytest.mark.parametrize(
    ("dtype", "largest"), [("float32", True), ("float64", False), ("float16", False), ("int8", True), ("uint64", False)]
)
def test_any_share_of_a_row_is_found_in_order(dtype, largest, rng):
    """A heap, a sort, and a sort in several shares, of which the last may not be needed."""
    short = np.dtype(dtype).kind + str(8 * np.dtype(dtype).itemsize)
    source = program(
        f"main(x: {short}[rows, n], k: u8[k]):\n return top_indices(x, axis=1, count=k, largest={largest})"
    )
    engine = compile_for(source)
    sizes = [
        (3, 1, 1),
        (2, 5, 0),
        (0, 40, 40),
        (3, 70, 32),
        (3, 70, 33),
        (2, 1700, 50),
        (2, 1500, 50),
        (1, 100_003, 100_003),
        (2, 140_000, 5000),
    ]
    for rows, length, count in sizes:
        for x in awkward_rows(rng, (rows, length), dtype):
            assert_runs_natively(engine, source, {"x": x, "k": np.zeros(count, np.uint8)})


@pytest.mark.parametrize(("length", "count"), [(3, 2), (100, 100), (4001, 40)])
def test_columns_of_a_fixed_length_are_sorted(length, count):
    check(compile_for, f"main(x: f32[{length}, n]):\n return top_indices(x, axis=0, count={count})", calls=2)


@pytest.mark.parametrize(("dtype", "limit", "threshold"), [("f32", "n", 0.3), ("f64", "21", 0.0), ("f32", "n", 1.0)])
def test_suppression_of_crowded_and_repeated_boxes(dtype, limit, threshold, rng):
    inputs = f"corners: {dtype}[2, n, 2, 2], scores: {dtype}[2, 3, n], eligible: bool[2, 3, n], t: {dtype}[()]"
    source = program(f"main({inputs}):\n return suppress_boxes(corners, scores, eligible, t, limit={limit})")
    engine = compile_for(source)
    for length in (0, 1, 17, 300):
        feeds = random_feeds(source, length, n=length)
        feeds["corners"] = np.sort(feeds["corners"], axis=2)[:, rng.integers(0, max(length, 1), length)]
        feeds["scores"] = np.where(feeds["scores"] > 1.5, np.nan, feeds["scores"].round(1))
        feeds["t"][...] = threshold
        assert_runs_natively(engine, source, feeds)


ALIGN = "main(x: {0}[2, {1}, h, w], boxes: {0}[n, 4], at: i32[n]):\n return roi_align(x, boxes, at, bins=[3, 2], {2})"


@pytest.mark.parametrize(
    ("dtype", "channels", "attributes", "tolerance"),
    [
        ("f32", "c", "scale=0.5", 1e-4),
        ("f32", "3", "half_pixel=True, samples=3", 1e-4),
        ("f64", "1", "half_pixel=True", 1e-12),
        ("f16", "70", "largest=True", 2e-3),
    ],
)
def test_regions_that_are_tiny_reversed_or_outside(dtype, channels, attributes, tolerance, rng):
    source = program(ALIGN.format(dtype, channels, attributes))
    engine = compile_for(source)
    for sizes in ({"c": 37, "h": 9, "w": 20, "n": 40}, {"c": 2, "h": 1, "w": 2, "n": 9}, {"n": 0}):
        feeds = random_feeds(source, **sizes)
        feeds["boxes"], feeds["at"] = feeds["boxes"] * 12 + 6, feeds["at"] % 2
        assert_runs_natively(engine, source, feeds, tolerance)


def test_a_region_that_is_garbage_is_an_error():
    source = program(ALIGN.format("f32", "2", "scale=1.0"))
    engine, feeds = compile_for(source), random_feeds(source, n=1) | {"at": np.int32([1])}
    for edge, complaint in [(np.nan, "not finite"), (-np.inf, "not finite"), (1e30, "samples along an axis")]:
        with pytest.raises(fusile.FusileError, match=complaint):
            engine.run(feeds | {"boxes": np.float32([[0, 0, 1, edge]])})
