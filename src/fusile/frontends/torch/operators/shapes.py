"""Views, and operators that only move elements."""

from functools import partial
from typing import Any

from fusile.builder import indexing, masks, padding, shapes
from fusile.builder.scatter import own_coordinates
from fusile.builder.value import Value, apply, iota
from fusile.frontends.torch.registry import Ints, imports
from fusile.frontends.torch.site import Number, Site, base_of, traced, typed
from fusile.frontends.torch.tensors import Untranslatable, is_dense, memory_order
from fusile.ir.dims import Size, maximum, minimum
from fusile.ir.dtypes import INT64
from fusile.ir.guards import Guard
from fusile.ir.shape import Dims
from fusile.ops.scatter import Pick, Scatter
from fusile.ops.views import inverse_order


def with_axis(x: Value) -> Value:
    """PyTorch lets a scalar be named by the axes 0 and -1."""
    return x if x.rank else x.reshape(1)


@imports("view", "view_copy", "_unsafe_view", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims")
def reshape(site: Site, x: Value) -> Value:
    return x.reshape(*site.dims)


@imports("expand")
def expand(site: Site, x: Value) -> Value:
    return x.broadcast(*site.dims)


@imports("permute", "permute_copy")
def permute(x: Value, order: Ints) -> Value:
    return x.transpose(*order)


@imports("transpose.int", "t")
def transpose(x: Value, first: int = 0, second: int = -1) -> Value:
    order = list(range(max(x.rank, 1)))
    order[first], order[second] = order[second], order[first]
    return with_axis(x).transpose(*order)


def _from_front(site: Site, index: Size, size: Size) -> Size:
    return index + size * indexing.is_negative(site, index)


def _first_place(site: Site, start: Size | None, size: Size) -> Size:
    return 0 if start is None else minimum(maximum(_from_front(site, start, size), 0), size)


@imports("slice.Tensor")
def slice_axis(site: Site, x: Value, axis: int, start: Size | None, end: Size | None, step: int) -> Value:
    if step > 1 or site.symbols.unknown(length := traced(site.node).shape[axis]):
        return indexing.slice_axis(site, x, axis, start or 0, x.dims[axis] if end is None else end, step)
    first = _first_place(site, start, x.dims[axis])
    return x.slice(axis, first, first + site.symbols.size(site, length))


@imports("select.int")
def select(site: Site, x: Value, axis: int, index: Size) -> Value:
    place = _from_front(site, index, x.dims[axis])
    return x.slice(axis, place, place + 1)


@imports("split.Tensor", "split_with_sizes")
def split(site: Site, x: Value, *, dim: int) -> list[Value]:
    return indexing.split(x, dim, *site.translated(part.shape[dim] for part in traced(site.node)))


@imports("unbind.int", "unbind_copy.int")
def unbind(site: Site, x: Value, axis: int) -> list[Value]:
    return indexing.unstack(x, x.axis(axis), len(traced(site.node)))


@imports("cat")
def cat(site: Site, parts: tuple[Value, ...], axis: int) -> Value:
    return indexing.join(site, [part.astype(site.dtype) for part in parts], axis)


@imports("slice_scatter")
def replace_slice(site: Site, x: Value, part: Value, axis: int, start: Size | None, _: Any, step: int) -> Value:
    size, length, part = x.dims[axis], part.dims[axis], part.astype(x.dtype)
    first = _first_place(site, start, size)
    if step == 1:
        return indexing.join(site, [x.slice(axis, 0, first), part, x.slice(axis, first + length, size)], axis)
    places = iota(length) * step + first
    return apply(Scatter(), x.move_axis(axis, 0), part.move_axis(axis, 0), places).move_axis(0, axis)


@imports("select_scatter")
def replace_element(site: Site, x: Value, part: Value, axis: int, index: Size) -> Value:
    return replace_slice(site, x, part.unsqueeze(x.axis(axis)), axis, index, None, 1)


@imports("flip")
def flip(x: Value, axes: Ints) -> Value:
    return x.reverse(*axes) if x.rank and axes else x


@imports("repeat")
def repeat(site: Site, x: Value, repeats: Dims) -> Value:
    return shapes.tile(site, x.unsqueeze(*range(len(repeats) - x.rank)), repeats)


@imports("diagonal")
def diagonal(site: Site, x: Value, offset: int, first: int, second: int) -> Value:
    axes, places = (x.axis(first), x.axis(second)), iota(site.dims[-1])
    matrices = x.transpose(*axes, *(axis for axis in range(x.rank) if axis not in axes))
    return apply(Pick(), matrices, places + max(-offset, 0), places + max(offset, 0)).move_axis(0, -1)


@imports("unfold")
def unfold(site: Site, x: Value, axis: int, length: Size, step: Size) -> Value:
    if not x.rank:
        return x
    axis = x.axis(axis)
    return x.gather((iota(site.dims[axis]) * step).unsqueeze(1) + iota(length), axis).move_axis(axis + 1, -1)


def _pad(mode: str, site: Site, x: Value, amounts: Dims, fill: Number = 0) -> Value:
    """The amounts are in pairs, from the last axis to the front."""
    by_axis = {x.rank - 1 - at // 2: (amounts[at], amounts[at + 1]) for at in range(0, len(amounts), 2)}
    if mode == "constant":
        return padding.pad(site, x, by_axis, mode, typed(fill, x.dtype))
    grown = {axis: (maximum(before, 0), maximum(after, 0)) for axis, (before, after) in by_axis.items()}
    cropped = {axis: (minimum(before, 0), minimum(after, 0)) for axis, (before, after) in by_axis.items()}
    return padding.pad(site, padding.pad(site, x, grown, mode), cropped)


imports("constant_pad_nd")(partial(_pad, "constant"))
imports(*(f"reflection_pad{rank}d" for rank in (1, 2, 3)))(partial(_pad, "reflect"))
imports(*(f"replication_pad{rank}d" for rank in (1, 2, 3)))(partial(_pad, "edge"))


@imports("triu")
def upper_triangle(x: Value, edge: Size) -> Value:
    return masks.triangle(x, edge, upper=True)


@imports("tril")
def lower_triangle(x: Value, edge: Size) -> Value:
    return masks.triangle(x, edge, upper=False)


def _memory(site: Site, owner: Any, dims: Dims, strides: Dims, offset: Size | None) -> tuple[Value, Value]:
    """The elements of the node `owner` as PyTorch lays them out, and the places among them that these strides reach."""
    example, whole = traced(owner), site.values[owner]
    own_offset, viewed_offset = site.translated([example.storage_offset(), traced(site.node.args[0]).storage_offset()])
    first = (viewed_offset if offset is None else offset) - own_offset
    last = first + sum((dim - 1) * stride for dim, stride in zip(dims, strides, strict=True))
    inside = (Guard(0, "<=", first).verdict(), Guard(last + 1, "<=", whole.shape.elements).verdict())
    if not is_dense(example) or False in inside or whole.dtype != site.dtype:
        raise Untranslatable(f"{site.node.target} reaches memory that no tensor of the graph covers")
    steps = (place * stride for place, stride in zip(own_coordinates(dims), strides, strict=True))
    return whole.transpose(*memory_order(example)).reshape(whole.shape.elements), sum(steps, typed(first, INT64))


@imports("as_strided")
def as_strided(site: Site, _: Value, dims: Dims, strides: Dims, offset: Size | None) -> Value:
    memory, places = _memory(site, base_of(site.node.args[0]), dims, strides, offset)
    return memory.gather(places)


@imports("as_strided_scatter")
def as_strided_scatter(site: Site, x: Value, part: Value, dims: Dims, strides: Dims, offset: Size | None) -> Value:
    memory, places = _memory(site, site.node.args[0], dims, strides, offset)
    order = memory_order(traced(site.node.args[0]))
    written = apply(Scatter(), memory, part.astype(x.dtype), places)
    return written.reshape(*(x.dims[axis] for axis in order)).transpose(*inverse_order(order))
