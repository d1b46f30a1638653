"""Programs that take fewer passes over memory than they have operators."""

import pytest

from fusile import passes
from tests.programs import assert_leaves_alone, assert_rewrites, launched, program, random_feeds
from tests.targets.test_operators import check


def checked_kernels(compiled, text, **fixed):
    """The names of the kernels, once the results have been found right."""
    engines = []
    check(lambda source: engines.append(compiled(source)) or engines[0], text, 3, **fixed)
    return launched(engines[0], random_feeds(program(text), **{name: sizes[0] for name, sizes in fixed.items()}))


def test_an_index_for_each_element_becomes_one_for_each_row():
    assert_rewrites(
        passes.simplify,
        before="""main(x: f32[7, 4], rows: i64[n, 1], new: f32[n, 4]):
    wide = broadcast(rows, dims=[n, 4])
    return pick(x, wide, iota(length=4)), scatter(x, new, wide, iota(length=4), combine="add")""",
        after="""main(x: f32[7, 4], rows: i64[n, 1], new: f32[n, 4]):
    flat = reshape(rows, dims=[n])
    return pick(x, flat), scatter(x, new, flat, combine="add")""",
    )


@pytest.mark.parametrize(
    "coordinates",
    [
        "each, literal(i64[4](0, 1, 2, 3))",
        "rows, literal(i64[4](0, 2, 1, 3))",
        "rows, literal(i64[3](0, 1, 2))",
        "rows, literal(i64[1, 1, 4](0, 1, 2, 3))",
    ],
)
def test_other_coordinates_stay(coordinates):
    assert_leaves_alone(
        passes.simplify, f"main(x: f32[7, 4], rows: i64[n, 1], each: i64[n, 4]):\n return pick(x, {coordinates})"
    )


def test_stacked_values_are_written_in_their_places(compiled_once):
    text = """main(x: f32[a, b], y: f32[c, b]):
    return concat(reshape(exp(x), dims=[a, 1, b]), reshape(cumulative_sum(y, axis=1), dims=[c, 1, b]), axis=1)"""
    assert len(checked_kernels(compiled_once, text, a=[5], c=[5])) == 2


def test_a_resize_is_written_where_its_convolution_reads_it(compiled_once):
    text = """main(small: f32[n, h, w, 8], skip: f32[n, 2 * h, 2 * w, 8], weights: f32[4, 16, 3, 3]):
    x = reshape(transpose(small, order=[0, 3, 1, 2]), dims=[n, 8, h, 1, w, 1])
    large = reshape(broadcast(x, dims=[n, 8, h, 2, w, 2]), dims=[n, 8, 2 * h, 2 * w])
    return convolution(concat(large, relu(transpose(skip, order=[0, 3, 1, 2])), axis=1), weights)"""
    kernels = checked_kernels(compiled_once, text, n=[1, 2], h=[2, 3, 7], w=[2, 5])
    assert [name for name in kernels[: kernels.index("packed_convolution")] if name != "pack"][:2] == ["layout", "relu"]
    assert kernels.count("layout") == 1
