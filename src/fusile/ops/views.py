"""Operators that change strides and leave the data where it is."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dims import Size, all_static, ceil_divide, floor_divide, maximum, minimum, product
from fusile.ir.dtypes import Array
from fusile.ir.guards import Guard
from fusile.ir.op import Op, normalize_axes
from fusile.ir.region import Region
from fusile.ir.shape import Dims, Shape, broadcast_guards


class View(Op):
    def view_of(self, x: Shape) -> int | None:
        return 0


class Identity(View, name="identity"):
    def infer(self, x: Shape) -> Shape:
        return x

    def evaluate(self, x: Array) -> Array:
        return x

    def forward_region(self, operand: int, region: Region, inputs: Sequence[Shape]) -> Region:
        return region

    backward_region = forward_region


@dataclass(frozen=True)
class Transpose(View, name="transpose"):
    """Axis `i` of the result is axis `order[i]` of the operand."""

    order: tuple[int, ...]

    def normalized(self, *inputs: Shape) -> Self:
        return replace(self, order=normalize_axes(self.order, len(self.order)))

    def infer(self, x: Shape) -> Shape:
        if len(self.order) != x.rank:
            raise FusileError(f"the order {list(self.order)} does not fit a tensor of rank {x.rank}")
        return x.permuted(self.order)

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.order)

    def forward_region(self, operand: int, region: Region, inputs: Sequence[Shape]) -> Region:
        return region.permuted(self.order)

    def backward_region(self, operand: int, region: Region, inputs: Sequence[Shape]) -> Region:
        return region.permuted(inverse_order(self.order))


def inverse_order(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


@dataclass(frozen=True)
class Reshape(View, name="reshape"):
    """The same elements in row-major order under other dimensions, one of which may be -1.

    Where strides cannot express that, it is no view, and lowering puts a copy before it.
    """

    dims: Dims

    def normalized(self, *inputs: Shape) -> Self:
        if self.dims.count(-1) != 1 or not inputs:
            return self
        rest = floor_divide(inputs[0].elements, -product(self.dims))
        return replace(self, dims=tuple(rest if dim == -1 else dim for dim in self.dims))

    def infer(self, x: Shape) -> Shape:
        return x.reshaped(self.dims) or Shape(x.dtype, self.dims)

    def requires(self, x: Shape) -> Iterator[Guard]:
        yield Guard(x.elements, "==", product(self.dims), "{} elements cannot be reshaped into {}")

    def evaluate(self, x: Array) -> Array:
        return x.reshape(all_static(self.dims))

    def accepts(self, x: Shape) -> bool:
        return x.reshaped(self.dims) is not None

    def view_of(self, x: Shape) -> int | None:
        return 0 if self.accepts(x) else None


@dataclass(frozen=True)
class Broadcast(View, name="broadcast"):
    dims: Dims

    def infer(self, x: Shape) -> Shape:
        if x.rank > len(self.dims):
            raise FusileError(f"{x} cannot be broadcast to {list(self.dims)}")
        return x.broadcast_to(self.dims)

    def requires(self, x: Shape) -> Iterator[Guard]:
        yield from broadcast_guards(self.dims, x.dims)
        yield from (Guard(0, "<=", dim, "a size cannot be {1}") for dim in self.dims if dim not in x.dims)

    def evaluate(self, x: Array) -> Array:
        view = np.broadcast_to(x, all_static(self.dims))
        view.flags.writeable = x.flags.writeable  # a part of it that repeats nothing may be overwritten
        return view

    def forward_region(self, operand: int, region: Region, inputs: Sequence[Shape]) -> Region:
        return region.spread(inputs[0].dims, self.dims)

    def backward_region(self, operand: int, region: Region, inputs: Sequence[Shape]) -> Region:
        return region.gathered(inputs[0].dims)


@dataclass(frozen=True)
class Slice(View, name="slice"):
    """On each of `axes`, every `step`th element from `start` up to `end`, where 0 <= start <= end <= size."""

    axes: tuple[int, ...]
    starts: Dims
    ends: Dims
    steps: tuple[int, ...] = ()

    def _ranges(self) -> Iterator[tuple[int, Size, Size, int]]:
        return zip(self.axes, self.starts, self.ends, self.steps or (1,) * len(self.axes), strict=True)

    def normalized(self, *inputs: Shape) -> Self:
        if not len(self.axes) == len(self.starts) == len(self.ends) == len(self.steps or self.axes):
            raise FusileError("it needs one start, end and step for each axis")
        if min(self.steps, default=1) < 1:
            raise FusileError("steps must be positive; `reverse` turns an axis round")
        return replace(super().normalized(*inputs), steps=self.steps if set(self.steps) != {1} else ())

    def infer(self, x: Shape) -> Shape:
        dims, strides = list(x.dims), list(x.strides)
        for axis, start, end, step in self._ranges():
            dims[axis], strides[axis] = ceil_divide(end - start, step), strides[axis] * step
        return Shape(x.dtype, dims, strides)

    def requires(self, x: Shape) -> Iterator[Guard]:
        for axis, start, end, _ in self._ranges():
            yield Guard(0, "<=", start, "a slice cannot start at {1}")
            yield Guard(start, "<=", end, "a slice starts at {}, after its end at {}")
            yield Guard(end, "<=", x.dims[axis], "a slice ends at {} on an axis of size {}")

    def evaluate(self, x: Array) -> Array:
        index = {axis: slice(start, end, step) for axis, start, end, step in self._ranges()}
        return x[(*(index.get(axis, slice(None)) for axis in range(x.ndim)), ...)]

    def offset(self, viewed: Shape) -> Size:
        return sum(start * viewed.strides[axis] for axis, start in zip(self.axes, self.starts, strict=True))

    def forward_region(self, operand: int, region: Region, inputs: Sequence[Shape]) -> Region:
        lower, upper = list(region.lower), list(region.upper)
        for axis, start, end, step in self._ranges():
            for edge in (lower, upper):
                edge[axis] = ceil_divide(minimum(maximum(edge[axis], start), end) - start, step)
        return Region(tuple(lower), tuple(upper))

    def backward_region(self, operand: int, region: Region, inputs: Sequence[Shape]) -> Region:
        lower, upper = list(region.lower), list(region.upper)
        for axis, start, _, step in self._ranges():
            lower[axis], upper[axis] = start + lower[axis] * step, start + (upper[axis] - 1) * step + 1
        return Region(tuple(lower), tuple(upper))


@dataclass(frozen=True)
class Reverse(View, name="reverse"):
    axes: tuple[int, ...]

    def infer(self, x: Shape) -> Shape:
        return Shape(x.dtype, x.dims, [-step if axis in self.axes else step for axis, step in enumerate(x.strides)])

    def evaluate(self, x: Array) -> Array:
        return np.flip(x, self.axes)

    def offset(self, viewed: Shape) -> Size:
        return sum((viewed.dims[axis] - 1) * viewed.strides[axis] for axis in self.axes)
