"""Shapes: a type, dimensions, and the strides that say where each element lies."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from fusile.errors import FusileError
from fusile.ir.dims import Dim, Expr, Size, Symbol, all_static, bounds, product, static, substitute, symbols, typical
from fusile.ir.dtypes import STRING, Array, DType, as_dtype, short_name
from fusile.ir.guards import Guard
from fusile.ir.lazy import cached_property

Dims = tuple[Size, ...]
Order = tuple[int, ...]  # axes, from the slowest in memory to the fastest


def as_sizes(sizes: Iterable[Size], what: str) -> Dims:
    try:
        return tuple(size if isinstance(size, Expr) else operator.index(size) for size in sizes)
    except TypeError:
        raise FusileError(f"The {what} must be a list of integers and Dims, not {sizes!r}.") from None


def packed_strides(dims: Dims, order: Iterable[int]) -> Dims:
    strides: list[Size] = [0] * len(dims)
    step: Size = 1
    for axis in reversed(list(order)):
        strides[axis] = step
        step = step * (dims[axis] or 1)
    return tuple(strides)


@dataclass(frozen=True, init=False)
class Shape:
    """A tensor's type and layout. Strides count elements; the default is row-major, called standard."""

    dtype: DType
    dims: Dims
    strides: Dims

    def __init__(self, dtype: DTypeLike, dims: Iterable[Size] = (), strides: Iterable[Size] | None = None) -> None:
        dims = as_sizes(dims, "dimensions")
        strides = packed_strides(dims, range(len(dims))) if strides is None else as_sizes(strides, "strides")
        if any(isinstance(dim, int) and dim < 0 for dim in dims):
            raise FusileError(f"A dimension cannot be negative: {list(dims)}.")
        if len(strides) != len(dims):
            raise FusileError(f"The dimensions {list(dims)} need {len(dims)} strides, not {list(strides)}.")
        vars(self).update(dtype=as_dtype(dtype), dims=dims, strides=strides)

    @staticmethod
    def of(array: Array) -> Shape:
        return Shape(array.dtype, array.shape)

    @staticmethod
    def in_order(dtype: DType, dims: Iterable[Size], order: Iterable[int]) -> Shape:
        dims = tuple(dims)
        return Shape(dtype, dims, packed_strides(dims, order))

    @property
    def rank(self) -> int:
        return len(self.dims)

    @cached_property
    def elements(self) -> Size:
        return product(self.dims)

    @property
    def bytes(self) -> Size:
        """The memory that a buffer with this layout spans."""
        if self.packed:
            return self.elements * self.dtype.itemsize
        last = sum((dim - 1) * stride for dim, stride in zip(self.dims, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize

    @cached_property
    def order(self) -> Order:
        """The axes from slowest to fastest. Those whose stride says nothing keep their places."""
        placed = [axis for axis in range(self.rank) if self.dims[axis] != 1 and self.strides[axis] != 0]
        ranked = iter(self._nesting(placed) or sorted(placed, key=lambda axis: -abs(typical(self.strides[axis]))))
        return tuple(next(ranked) if axis in placed else axis for axis in range(self.rank))

    def _nesting(self, axes: Sequence[int]) -> list[int] | None:
        """The order in which `axes` are packed, if they are. Typical strides cannot tell, since a size may be 0."""
        nested: list[int] = []
        step: Size = 1
        for _ in axes:
            fitting = [axis for axis in axes if self.strides[axis] == step and axis not in nested]
            if not fitting:
                return None
            nested.insert(0, fitting[-1])
            step = step * (self.dims[fitting[-1]] or 1)
        return nested

    def lies_in(self, order: Iterable[int]) -> bool:
        """Whether the elements are packed with the axes in this order."""
        return self._has_strides(packed_strides(self.dims, order))

    def _has_strides(self, strides: Dims) -> bool:
        return 0 in self.dims or all(
            dim == 1 or a == b for dim, a, b in zip(self.dims, self.strides, strides, strict=True)
        )

    def same_layout(self, other: Shape) -> bool:
        return (self.dtype, self.dims) == (other.dtype, other.dims) and self._has_strides(other.strides)

    @cached_property
    def standard(self) -> bool:
        """Packed in row-major order."""
        return self.lies_in(range(self.rank))

    @property
    def packed(self) -> bool:
        """Without gaps or overlaps, in any order of the axes."""
        return self.standard or self.lies_in(self.order)

    @property
    def transposed(self) -> bool:
        return self.order != tuple(range(self.rank))

    @property
    def broadcasted(self) -> bool:
        return any(stride == 0 and dim != 1 for dim, stride in zip(self.dims, self.strides, strict=True))

    @property
    def scalar(self) -> bool:
        """All strides are zero: one element stands everywhere."""
        return all(stride == 0 for stride in self.strides)

    @property
    def dynamic(self) -> bool:
        return any(isinstance(dim, Expr) for dim in self.dims)

    @property
    def is_numeric(self) -> bool:
        """Whether values lie in plain memory, unlike strings, tuples and sequences."""
        return self.dtype != STRING

    @property
    def symbols(self) -> frozenset[Symbol]:
        return symbols(*self.dims, *self.strides)

    def admits(self, array: Array) -> bool:
        """Whether an array of numbers has this type and rank, and each size within its dimension's bounds."""
        if array.dtype != self.dtype or array.ndim != self.rank or array.dtype.hasobject:
            return False
        lows, highs = self._bounds
        return all(map(operator.le, lows, array.shape)) and all(map(operator.le, array.shape, highs))

    @cached_property
    def _bounds(self) -> tuple[list[float], list[float]]:
        return [bounds(dim)[0] for dim in self.dims], [bounds(dim)[1] for dim in self.dims]

    def as_standard(self) -> Shape:
        return self if self.standard else Shape(self.dtype, self.dims)

    def permuted(self, order: Sequence[int]) -> Shape:
        return Shape(self.dtype, [self.dims[axis] for axis in order], [self.strides[axis] for axis in order])

    def resized(self, axis: int, size: Size) -> Shape:
        """Another size on one axis, with the same strides."""
        return Shape(
            self.dtype, [size if at == axis % self.rank else dim for at, dim in enumerate(self.dims)], self.strides
        )

    def broadcast_to(self, dims: Dims) -> Shape:
        own = [0 if dim == 1 else stride for dim, stride in zip(self.dims, self.strides, strict=True)]
        return Shape(self.dtype, dims, [0] * (len(dims) - self.rank) + own)

    def runs(self) -> list[tuple[Size, Size]]:
        """The length and the stride of each run of axes whose elements are evenly spaced."""
        runs: list[tuple[Size, Size]] = []
        for dim, stride in zip(self.dims, self.strides, strict=True):
            if runs and runs[-1][1] == stride * dim:
                runs[-1] = runs[-1][0] * dim, stride
            elif dim != 1:
                runs.append((dim, stride))
        return runs

    def reshaped(self, dims: Dims) -> Shape | None:
        """The same memory under other dimensions, if strides can express that."""
        if self.standard:
            return Shape(self.dtype, dims)
        runs = self.runs()
        strides: list[Size] = []
        covered: Size = 1
        for dim in reversed(dims):
            strides.append(runs[-1][1] * covered)
            covered = covered * dim
            if covered == runs[-1][0] and len(runs) > 1:
                runs.pop()
                covered = 1
        return Shape(self.dtype, dims, strides[::-1]) if len(runs) == 1 else None

    def substituted(self, values: Mapping[str, Size]) -> Shape:
        dims = tuple(substitute(dim, values) for dim in self.dims)
        if self.dynamic and self.packed:
            return Shape.in_order(self.dtype, dims, self.order)
        return Shape(self.dtype, dims, [substitute(stride, values) for stride in self.strides])

    def named_after(self, owner: str) -> Shape:
        """This shape with a name of its own for each unnamed dimension."""
        unnamed = {axis: dim for axis, dim in enumerate(self.dims) if isinstance(dim, Dim) and not dim.name}
        if not unnamed:
            return self
        dims = [
            unnamed[axis].renamed(f"{owner}.{axis}") if axis in unnamed else dim for axis, dim in enumerate(self.dims)
        ]
        return Shape.in_order(self.dtype, dims, self.order)

    def empty(self) -> Array:
        """A new array with this layout, which must be static."""
        return self.view(np.empty(static(self.bytes), np.uint8))

    def view(self, memory: Array, offset: int = 0) -> Array:
        """An array with this layout, which must be static, over the bytes of `memory`."""
        strides = [static(stride) * self.dtype.itemsize for stride in self.strides]
        return np.ndarray(all_static(self.dims), self.dtype, memory, offset if self.elements else 0, strides)

    def __repr__(self) -> str:
        strides = "" if self.standard else f".strided({', '.join(map(str, self.strides))})"
        return f"{short_name(self.dtype)}[{', '.join(map(str, self.dims))}]{strides}"


@dataclass(frozen=True, init=False, repr=False)
class CompoundShape(Shape):
    """The shape of a Python value that holds tensors. It has no memory of its own."""

    parts: tuple[Shape, ...]

    def __init__(self, *parts: Shape) -> None:
        super().__init__(STRING)
        vars(self).update(parts=parts)

    @property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*(part.symbols for part in self.parts))

    def substituted(self, values: Mapping[str, Size]) -> Shape:
        return type(self)(*(part.substituted(values) for part in self.parts))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.parts))})"


class TupleShape(CompoundShape):
    """The results of an operator that has several."""


class SequenceShape(CompoundShape):
    """A list of any length. Its one part describes the items, with unnamed `Dim`s where they may differ."""


class MapShape(CompoundShape):
    """A dict of Python's own numbers and strings. Its parts are scalars, for the types of the keys and the values."""


class OptionalShape(CompoundShape):
    """None, or a value of its one part."""


def common_size(a: Size, b: Size) -> Size:
    """The plainer of two sizes that a guard makes equal."""
    return min(a, b, key=lambda size: len(size.key) if isinstance(size, Expr) else 0)


def broadcast_dims(*operands: Dims) -> Dims:
    """NumPy's broadcasting, on the guess that a symbolic size is not 1. See `broadcast_guards`."""
    result: list[Size] = [1] * max(map(len, operands), default=0)
    for dims in operands:
        for axis, dim in enumerate(dims, len(result) - len(dims)):
            if dim != 1:
                result[axis] = dim if result[axis] == 1 else common_size(result[axis], dim)
    return tuple(result)


def broadcast_guards(target: Dims, *operands: Dims) -> Iterator[Guard]:
    """What must hold for each operand to broadcast to `target`."""
    for dims in operands:
        for dim, wanted in zip(reversed(dims), reversed(target), strict=False):
            if dim != 1 and dim != wanted:
                yield Guard(dim, "==", wanted, "the sizes {} and {} cannot be broadcast together", broadcasts=True)


def leading_order(dims: Dims, operands: Iterable[Shape]) -> Order:
    """The order of axes for a result that goes through its operands in step: theirs, if one is permuted."""
    spread = [dim != 1 for dim in dims]
    full = (shape for shape in operands if [dim != 1 for dim in shape.dims] == spread and not shape.broadcasted)
    return next((shape.order for shape in full if shape.transposed), tuple(range(len(dims))))
