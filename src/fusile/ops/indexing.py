"""Operators that pick, join and count elements."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from fusile.errors import FusileError, OperandError
from fusile.ir.dims import Size, static, typical
from fusile.ir.dtypes import INT32, INT64, Array
from fusile.ir.guards import Guard
from fusile.ir.op import Op
from fusile.ir.region import Region
from fusile.ir.shape import Dims, Shape, common_size
from fusile.ops.pointwise import common_type


def check_index_type(indices: Shape) -> None:
    if indices.dtype not in (INT32, INT64):
        raise FusileError(f"indices must be int32 or int64, not {indices.dtype}")


def check_indices(indices: Array, size: int, axis: int, operand: int = 1, from_end: bool = True) -> None:
    """With `from_end`, a negative index counts from the end."""
    outside = indices[(indices < (-size if from_end else 0)) | (indices >= size)]
    if outside.size:
        raise OperandError(f"index {outside[0]} is outside axis {axis}, which has size {size}", operand)


@dataclass(frozen=True)
class Gather(Op, name="gather"):
    """`gather(data, indices)`: the indices' axes take the place of `axis`."""

    axis: int = 0

    def infer(self, data: Shape, indices: Shape) -> Shape:
        check_index_type(indices)
        dims = (*data.dims[: self.axis], *indices.dims, *data.dims[self.axis + 1 :])
        return Shape.in_order(data.dtype, dims, data.order if indices.rank == 1 else range(len(dims)))

    def evaluate(self, data: Array, indices: Array) -> Array:
        check_indices(indices, data.shape[self.axis], self.axis)
        return np.asarray(data.take(indices, self.axis), data.dtype)


@dataclass(frozen=True)
class Concat(Op, name="concat"):
    """The result's axes lie in the order of the largest operand's."""

    axis: int = 0

    def infer(self, first: Shape, *others: Shape) -> Shape:
        parts = (first, *others)
        if any(part.rank != first.rank for part in others):
            raise FusileError(f"its operands must have one rank, unlike {', '.join(map(str, parts))}")
        dims = first.dims
        for part in others:
            dims = tuple(map(common_size, dims, part.dims))
        dims = (*dims[: self.axis], self.starts(parts)[-1], *dims[self.axis + 1 :])
        largest = max(parts, key=lambda part: (not part.broadcasted, typical(part.elements)))
        return Shape.in_order(common_type(*parts), dims, largest.order)

    def requires(self, first: Shape, *others: Shape) -> Iterator[Guard]:
        for part in others:
            for axis in range(first.rank):
                if axis != self.axis:
                    yield Guard(first.dims[axis], "==", part.dims[axis], f"sizes {{}} and {{}} differ on axis {axis}")

    def evaluate(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)

    def starts(self, parts: Sequence[Shape]) -> list[Size]:
        """Where each part begins on the axis, and where the last one ends."""
        return list(accumulate([0, *(part.dims[self.axis] for part in parts)]))

    def forward_region(self, operand: int, region: Region, inputs: Sequence[Shape]) -> Region:
        def shifted(corner: Dims) -> Dims:
            return tuple(at + self.starts(inputs)[operand] * (axis == self.axis) for axis, at in enumerate(corner))

        return Region(shifted(region.lower), shifted(region.upper))


@dataclass(frozen=True)
class Iota(Op, name="iota"):
    """0, 1, 2 and so on, as int64."""

    length: Size

    def infer(self) -> Shape:
        return Shape(INT64, [self.length])

    def requires(self) -> Iterator[Guard]:
        yield Guard(0, "<=", self.length, "a size cannot be {1}")

    def evaluate(self) -> Array:
        return np.arange(static(self.length), dtype=INT64)
