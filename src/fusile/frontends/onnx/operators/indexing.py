"""Operators that pick and join parts of tensors."""

from itertools import accumulate, pairwise

from fusile.builder import indexing, masks
from fusile.builder.value import Value, where
from fusile.errors import FusileError
from fusile.frontends.onnx.registry import Ints, Sizes, imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dims import ceil_divide, minimum
from fusile.ir.dtypes import INT64
from fusile.ir.guards import Guard
from fusile.ir.op import normalize_axes

imports("Gather")(indexing.gather)


@imports("Concat")
def concat_(site: Site, *parts: Value, axis: int) -> Value:
    return indexing.join(site, parts, axis)


@imports("Split")
def split_(site: Site, x: Value, split: Sizes = (), *, axis: int = 0, num_outputs: int | None = None) -> list[Value]:
    count, size = len(site.node.outputs), x.dims[x.axis(axis)]
    if (parts := len(split) or num_outputs or count) != count:
        raise FusileError(f"it has {count} outputs for {parts} parts")
    if num_outputs and not split:
        ends = [*(minimum(ceil_divide(size, count) * part, size) for part in range(1, count)), size]
    else:
        ends = list(accumulate(split or [size // count] * count))
        site.assume(Guard(ends[-1], "==", size, f"the parts add up to {{}}, but axis {axis} has size {{}}"))
    return [x.slice(axis, start, end) for start, end in pairwise([0, *ends])]


@imports("Slice")
def slice_(
    site: Site, x: Value, starts: Sizes, ends: Sizes, axes: Ints | None = None, steps: Ints | None = None
) -> Value:
    axes, steps = axes or tuple(range(len(starts))), steps or (1,) * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise FusileError("it needs one start, end and step for each axis")
    for axis, start, end, step in zip(normalize_axes(axes, x.rank), starts, ends, steps, strict=True):
        x = indexing.slice_axis(site, x, axis, start, end, step)
    return x


@imports("Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    return masks.triangle(x, 0 if k is None else k.reshape(), bool(upper))


@imports("OneHot")
def one_hot(site: Site, indices: Value, depth: Sizes, values: Value, *, axis: int = -1) -> Value:
    if len(depth) != 1:
        raise FusileError(f"the depth must be one number, not {len(depth)}")
    indices = indices.astype(INT64)
    if site.opset >= 11:
        indices = where(indices < 0, indices + depth[0], indices)
    off, on = indexing.split(values.reshape(2), 0, 1, 1)
    return where(masks.one_hot(site, indices, depth[0], axis), on, off)
