"""Reading and writing at places that tensors give. Only `index` and `index_put` let a place count from the end."""

import math

from fusile.builder import reductions, scatter, selection
from fusile.builder.precision import widened
from fusile.builder.value import Value, apply, constant, where
from fusile.errors import FusileError
from fusile.frontends.torch.operators.shapes import with_axis
from fusile.frontends.torch.registry import imports
from fusile.frontends.torch.site import Number, Site, typed
from fusile.ir.dims import Size
from fusile.ir.dtypes import BOOL, INT64, UINT8
from fusile.ir.shape import broadcast_dims
from fusile.ops.cumulative import CumulativeSum
from fusile.ops.scatter import Pick
from fusile.ops.views import inverse_order

Indices = tuple[Value | None, ...]

_COMBINATIONS = {"sum": "add", "add": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


@imports("embedding")
def embedding(table: Value, indices: Value) -> Value:
    return apply(Pick(from_end=False), table, indices)


@imports("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bags(
    site: Site,
    table: Value,
    indices: Value,
    offsets: Value,
    *,
    mode: int,
    per_sample_weights: Value | None,
    padding_idx: int,
) -> Value:
    """The modes are sum, mean and maximum. Rows that do not count go to a spare bag at the end."""
    [count], bags, rows = indices.dims, site.dims[0], widened(embedding(table, indices))
    zero, one = constant(0, INT64), constant(1, INT64)
    starts = scatter.scattered(zero.broadcast(count + 1), one.broadcast(*offsets.dims), [offsets], "add", False)
    owners = reductions.cumulative(CumulativeSum, starts, 0).slice(0, 0, count) - 1
    owners = where(indices.equals(padding_idx), bags, owners.at_most(bags))
    sizes = scatter.scattered(zero.broadcast(bags + 1), one.broadcast(count), [owners], "add").unsqueeze(1)
    if per_sample_weights:
        rows *= widened(per_sample_weights).unsqueeze(1)
    start, combination = (-math.inf, "max") if mode == 2 else (0, "add")
    totals = scatter.scattered(rows.like(start).broadcast(bags + 1, table.dims[1]), rows, [owners], combination)
    return where(sizes > 0, totals / sizes.astype(rows.dtype) if mode == 1 else totals, 0).slice(0, 0, bags)


@imports("index_select")
def index_select(x: Value, axis: int, indices: Value) -> Value:
    return embedding(with_axis(x).move_axis(axis, 0), with_axis(indices)).move_axis(0, axis)


def _coordinates(indices: Value, axis: int) -> list[Value]:
    coordinates = scatter.own_coordinates(with_axis(indices).dims)
    coordinates[axis] = with_axis(indices)
    return coordinates


@imports("gather")
def gather(x: Value, axis: int, indices: Value) -> Value:
    return apply(Pick(from_end=False), with_axis(x), *_coordinates(indices, axis))


def _updates_for(indices: Value, source: Number, like: Value) -> Value:
    """A source may be larger than the indices."""
    updates = typed(source, like.dtype)
    for axis, size in enumerate(indices.dims if updates.rank else ()):
        updates = updates.slice(axis, 0, size)
    return updates.broadcast(*with_axis(indices).dims)


@imports("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce", "scatter_reduce.two")
def scatter_elements(
    x: Value, axis: int, indices: Value, source: Number, reduce: str | None = None, include_self: bool = True
) -> Value:
    if 0 in indices.dims:
        return x
    x, updates, places = with_axis(x), _updates_for(indices, source, x), _coordinates(indices, axis)

    def scattered(data: Value, updates: Value, combine: str) -> Value:
        return scatter.scattered(data, updates.broadcast(*with_axis(indices).dims), places, combine, from_end=False)

    if reduce is None:
        return scattered(x, updates, "none")
    if not include_self:  # any one update will do as the start of a minimum or a maximum
        x = scattered(x, updates if reduce in ("amax", "amin") else x.like(reduce == "prod"), "none")
    if reduce != "mean":
        return scattered(x, updates, _COMBINATIONS[reduce])
    if include_self:
        return scattered(x, updates, "mean")
    if x.dtype.kind in "biu":
        raise FusileError("it takes the mean of integers")
    counts = scattered(x.like(0).broadcast(*x.dims), x.like(1), "add")
    return scattered(x, updates, "add") / counts.at_least(1)


@imports("scatter_add")
def scatter_add(x: Value, axis: int, indices: Value, source: Value) -> Value:
    return scatter_elements(x, axis, indices, source, "sum")


def _is_mask(index: Value) -> bool:
    return index.dtype in (BOOL, UINT8)


class _Indexing:
    """NumPy's advanced indexing. The indexed axes move to the front, where `Pick` and `Scatter` take them."""

    def __init__(self, site: Site, x: Value, indices: Indices) -> None:
        plain: list[Value | None] = []
        for index in indices:
            if index and _is_mask(index):
                rows = selection.non_zero(site, index)
                plain += [rows.slice(0, axis, axis + 1).squeeze(0) for axis in range(index.rank)]
            else:
                plain.append(index)
        self.axes = [axis for axis, index in enumerate(plain) if index]
        self.coordinates = [index for index in plain if index]
        self.order = (*self.axes, *(axis for axis in range(x.rank) if axis not in self.axes))
        self.points = broadcast_dims(*(index.dims for index in self.coordinates))
        self.dims = (*self.points, *(x.dims[axis] for axis in self.order[len(self.axes) :]))
        # The points take the place of the indexed axes if those are neighbours, and otherwise stay in front.
        lead, count = self.axes[0] * (self.axes[-1] - self.axes[0] < len(self.axes)), len(self.points)
        self.result_order = (*range(count, count + lead), *range(count), *range(count + lead, len(self.dims)))


@imports("index.Tensor", "_unsafe_index.Tensor")
def index(site: Site, x: Value, indices: Indices) -> Value:
    at = _Indexing(site, x, indices)
    if len(at.axes) == 1:
        return x.gather(at.coordinates[0], at.axes[0])
    return apply(Pick(), x.transpose(*at.order), *at.coordinates).transpose(*at.result_order)


@imports("index_put", "_unsafe_index_put")
def index_put(site: Site, x: Value, indices: Indices, values: Value, accumulate: bool) -> Value:
    values = values.astype(x.dtype)
    if len(indices) == 1 and (mask := indices[0]) and _is_mask(mask) and values.shape.elements == 1 and not accumulate:
        return where(mask.astype(BOOL).unsqueeze(*range(mask.rank, x.rank)), values.reshape(), x)
    at = _Indexing(site, x, indices)
    values = values.squeeze(*range(values.rank - len(at.dims)))
    updates = values.broadcast(*(at.dims[axis] for axis in at.result_order)).transpose(*inverse_order(at.result_order))
    written = scatter.scattered(x.transpose(*at.order), updates, at.coordinates, "add" if accumulate else "none")
    return written.transpose(*inverse_order(at.order))


@imports("nonzero")
def non_zero(site: Site, x: Value) -> Value:
    return selection.non_zero(site, x).transpose(1, 0)


@imports("topk")
def top_k(x: Value, count: Size, axis: int, largest: bool) -> list[Value]:
    return selection.top_k(with_axis(x.astype(UINT8) if x.dtype == BOOL else x), count, axis, largest)


@imports("sort", "sort.stable")
def sort(x: Value, *, dim: int, descending: bool) -> list[Value]:
    return top_k(x, with_axis(x).dims[dim], dim, descending)
