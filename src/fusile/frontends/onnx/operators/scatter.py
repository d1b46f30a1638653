"""Operators that read or write at places which an index tensor gives."""

from fusile.builder import scatter
from fusile.builder.value import Value, apply, constant, where
from fusile.errors import FusileError
from fusile.frontends.onnx.registry import imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dtypes import INT64
from fusile.ir.guards import Guard
from fusile.ops.pointwise import Remainder
from fusile.ops.scatter import Pick, Scatter

imports("GatherElements")(scatter.gather_elements)
imports("GatherND")(scatter.gather_nd)
imports("Scatter", "ScatterElements")(scatter.scatter_elements)
imports("ScatterND")(scatter.scatter_nd)


@imports("TensorScatter")
def tensor_scatter(
    site: Site, cache: Value, update: Value, starts: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    if (axis := cache.axis(axis)) == 0 or update.rank != cache.rank:
        raise FusileError("the cache and the update must have one rank, and the sequence cannot be on the batch axis")
    if mode not in ("linear", "circular"):
        raise FusileError(f"the mode must be linear or circular, not {mode!r}")
    site.assume(Guard(update.dims[axis], "<=", cache.dims[axis], "an update of length {} exceeds the cache's, {}"))
    *prefix, places = scatter.own_coordinates([*cache.dims[:axis], update.dims[axis]])
    starts = constant(0, INT64) if starts is None else starts.reshape(cache.dims[0], *[1] * axis)
    places = places + starts
    if mode == "circular":
        places = apply(Remainder(), places, places.like(cache.dims[axis]))
    return apply(Scatter(from_end=mode == "circular"), cache, update, *prefix, places)


@imports("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    if {batch_axis, time_axis} != {0, 1} or x.rank < 2:
        raise FusileError("the batch and the time must be on the first two axes")
    coordinates = scatter.own_coordinates(x.dims[:2])
    time, lengths = coordinates[time_axis], lengths.reshape(x.dims[batch_axis]).unsqueeze(time_axis)
    coordinates[time_axis] = where((time < lengths) | (lengths < 0), lengths - 1 - time, time)
    return apply(Pick(from_end=False), x, *coordinates)
