"""Reading and writing at places which an index tensor gives. All become `pick` or `scatter`."""

from collections.abc import Sequence

from fusile.builder.context import Context
from fusile.builder.value import Value, apply, constant, from_sizes, iota, where
from fusile.errors import FusileError
from fusile.ir.dims import Size
from fusile.ir.dtypes import BOOL, FLOAT64, INT64, as_dtype, is_float, is_signed, working_type
from fusile.ir.guards import Guard
from fusile.ops.pointwise import Remainder, number_type
from fusile.ops.scatter import COMBINATIONS, Pick, Scatter


def own_coordinates(dims: Sequence[Size]) -> list[Value]:
    """For each axis of a tensor with these dimensions, every element's place on it, ready to broadcast."""
    return [iota(dim).reshape(dim, *[1] * (len(dims) - 1 - axis)) for axis, dim in enumerate(dims)]


def _element_coordinates(context: Context, data: Value, indices: Value, axis: int) -> list[Value]:
    """An element of `indices` stands for its own place, except on `axis`."""
    if indices.rank != data.rank:
        raise FusileError(f"the indices must have the data's rank, {data.rank}, not {indices.rank}")
    coordinates = own_coordinates(indices.dims)
    coordinates[data.axis(axis)] = indices
    for other, (reach, size) in enumerate(zip(indices.dims, data.dims, strict=True)):
        if other != data.axis(axis):
            context.assume(
                Guard(reach, "<=", size, f"on axis {other}, the indices have size {{}} and the data only {{}}")
            )
    return coordinates


def _columns(indices: Value, count: int) -> list[Value]:
    return [indices.slice(-1, column, column + 1).squeeze(-1) for column in range(count)]


def _tuple_length(indices: Value) -> Size:
    if not indices.rank:
        raise FusileError("the indices must have at least one axis")
    return indices.dims[-1]


def gather_elements(context: Context, data: Value, indices: Value, *, axis: int = 0) -> Value:
    return apply(Pick(), data, *_element_coordinates(context, data, indices, axis))


def gather_nd(context: Context, data: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    length = int(context.constant(from_sizes(_tuple_length(indices))))  # it decides the result's rank
    if not 0 <= batch_dims < min(data.rank, indices.rank):
        raise FusileError(f"batch_dims is {batch_dims}, but the ranks are {data.rank} and {indices.rank}")
    if not 1 <= length <= data.rank - batch_dims:
        raise FusileError(f"an index must have 1 to {data.rank - batch_dims} coordinates, not {length}")
    for ours, theirs in zip(data.dims[:batch_dims], indices.dims, strict=False):
        context.assume(Guard(ours, "==", theirs, "the data has a batch of {}, and the indices one of {}"))
    return apply(Pick(), data, *own_coordinates(indices.dims[:-1])[:batch_dims], *_columns(indices, length))


def scatter_elements(
    context: Context, data: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    return scattered(data, updates, _element_coordinates(context, data, indices, axis), reduction)


def scatter_nd(context: Context, data: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    length = data.rank + indices.rank - 1 - updates.rank
    if not 0 <= length <= data.rank:
        raise FusileError(f"the updates {updates.shape} do not fit the data {data.shape} and indices {indices.shape}")
    context.assume(Guard(_tuple_length(indices), "==", length, "an index has {} coordinates, but the updates need {}"))
    if length:
        return scattered(data, updates, _columns(indices, length), reduction)
    everything = constant(0, INT64).broadcast(*indices.dims[:-1])
    return scattered(data.unsqueeze(0), updates, [everything], reduction).squeeze(0)


def scattered(
    data: Value, updates: Value, coordinates: Sequence[Value], reduction: str, from_end: bool = True
) -> Value:
    """`coordinates` has a tensor for each of the first axes of `data`."""
    if updates.dtype != data.dtype:
        raise FusileError(f"the updates must have the data's type, {data.dtype}, not {updates.dtype}")
    if reduction == "none":
        return apply(Scatter(from_end=from_end), data, updates, *coordinates)
    if reduction == "mean":
        return _scattered_mean(data, updates, coordinates)
    if reduction not in COMBINATIONS:
        raise FusileError(f"the reduction must be none, mean, {', '.join(COMBINATIONS)}, not {reduction!r}")
    if data.dtype == BOOL:
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
    wide = working_type(data.dtype)
    return apply(Scatter(reduction, from_end), data.astype(wide), updates.astype(wide), *coordinates).astype(data.dtype)


def _scattered_mean(data: Value, updates: Value, coordinates: Sequence[Value]) -> Value:
    """The original element counts as one. Integers are rounded down."""
    dtype = number_type(data.shape)
    wide = FLOAT64 if is_float(dtype) else INT64 if is_signed(dtype) else as_dtype("uint64")
    one = constant(1, wide)
    total = apply(Scatter("add"), data.astype(wide), updates.astype(wide), *coordinates)
    count = apply(Scatter("add"), one.broadcast(*data.dims), one.broadcast(*updates.dims), *coordinates)
    mean = total / count
    if wide == INT64:
        mean = where(apply(Remainder(), total, count) < 0, mean - 1, mean)
    return mean.astype(dtype)
