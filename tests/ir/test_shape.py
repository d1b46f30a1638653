import numpy as np
import pytest

from fusile import Dim, FusileError, Shape, make_op
from fusile.ir.region import Region
from tests.programs import program

TRAITS = ("standard", "packed", "transposed", "broadcasted", "scalar", "dynamic")
n = Dim("n")


@pytest.mark.parametrize(
    ("dims", "strides", "traits"),
    [
        ([2, 3], None, "standard packed"),
        ([3, 2], [1, 3], "packed transposed"),
        ([2, 3], [4, 1], ""),
        ([3, 2], [1, 4], "transposed"),
        ([2, 3], [0, 1], "broadcasted"),
        ([2, 3], [0, 0], "broadcasted scalar"),
        ([1], [0], "standard packed scalar"),
        ([2, 1, 3], [3, 99, 1], "standard packed"),
        ([n, 3], None, "standard packed dynamic"),
        ([n, 3], [1, n], "packed transposed dynamic"),
    ],
)
def test_traits(dims, strides, traits):
    shape = Shape("float32", dims, strides)
    assert [trait for trait in TRAITS if getattr(shape, trait)] == traits.split()


@pytest.mark.parametrize(
    "arguments", [("float33", [2]), ("float32", [-2]), ("float32", [2.5]), ("float32", [2], [1, 1])]
)
def test_bad_shapes_are_refused(arguments):
    with pytest.raises(FusileError):
        Shape(*arguments)


def test_pointwise_operators_keep_a_packed_permuted_layout():
    results = program("""
        main(x: f32[2, 3, 4], bias: f32[3]):
            t = transpose(x, order=[2, 0, 1])
            return tanh(t), add(bias, t), neg(slice(t, axes=[0], starts=[0], ends=[2]))""").main.results
    assert [result.shape.strides for result in results] == [(1, 12, 4), (1, 12, 4), (1, 6, 2)]


def test_a_reshape_is_a_view_exactly_when_numpy_finds_strides(rng):
    splits = [(24,), (2, 12), (6, 4), (2, 3, 4), (4, 6), (1, 24, 1), (3, 2, 2, 2), (12, 2)]
    for _ in range(200):
        array = np.zeros(splits[rng.integers(len(splits))], np.uint8)
        array = np.repeat(array, 2, axis=-1)[..., ::2] if rng.random() < 0.3 else array
        array, dims = array.transpose(rng.permutation(array.ndim)), splits[rng.integers(len(splits))]
        ours, theirs = Shape("uint8", array.shape, array.strides).reshaped(dims), array.reshape(dims)
        assert (ours is not None) == np.shares_memory(array, theirs)
        assert ours is None or ours.same_layout(Shape("uint8", dims, theirs.strides))


def test_regions_through_a_broadcast():
    add = make_op("add")
    inputs = [Shape("float32", [4, 2, 4]), Shape("float32", [1, 4])]
    assert add.forward_region(1, Region((0, 0), (1, 2)), inputs) == Region((0, 0, 0), (4, 2, 2))
    inputs = [Shape("float32", [5, 7]), Shape("float32", [5, 1])]
    assert add.backward_region(1, Region((1, 4), (3, 6)), inputs) == Region((1, 0), (3, 1))
    assert add.backward_region(0, Region((1, 4), (3, 6)), inputs) == Region((1, 4), (3, 6))


@pytest.mark.parametrize(
    "op",
    [
        make_op("transpose", order=[2, 0, 1]),
        make_op("slice", axes=[0, 2], starts=[1, 1], ends=[4, 6], steps=[1, 2]),
        make_op("broadcast", dims=[2, 4, 3, 6]),
        make_op("reshape", dims=[6, 4]),
        make_op("reverse", axes=[0]),
        make_op("identity"),
    ],
    ids=lambda op: op.name,
)
def test_regions_cover_what_a_view_shows(op, rng):
    def some_region(dims):
        lower = [int(rng.integers(dim)) for dim in dims]
        return Region(
            tuple(lower), tuple(int(rng.integers(low, dim)) + 1 for low, dim in zip(lower, dims, strict=True))
        )

    def inside(array, region):
        return set(array[tuple(map(slice, region.lower, region.upper))].flat)

    source = np.arange(24).reshape(4, 1, 6)
    view, inputs = op.evaluate(source), [Shape.of(source)]
    for _ in range(30):
        region = some_region(view.shape)
        assert inside(view, region) <= inside(source, op.backward_region(0, region, inputs))
        region = some_region(source.shape)
        assert inside(source, region) & set(view.flat) <= inside(view, op.forward_region(0, region, inputs))
