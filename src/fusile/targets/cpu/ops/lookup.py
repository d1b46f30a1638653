"""A gather in two halves: the check of its indices, and the reading, which can then be part of a chain."""

from dataclasses import dataclass

import numpy as np

from fusile.ir.dims import Size, static
from fusile.ir.dtypes import INT64, Array
from fusile.ir.op import Instruction, Op
from fusile.ir.shape import Shape
from fusile.ops.indexing import Gather, check_indices


@dataclass(frozen=True)
class CheckIndices(Op, name="check_indices"):
    """Counted from the front of an axis of this size."""

    table_axis: int
    size: Size

    def infer(self, indices: Shape) -> Shape:
        return Shape(INT64, indices.dims)

    def evaluate(self, indices: Array) -> Array:
        check_indices(indices, static(self.size), self.table_axis, operand=0)
        return np.where(indices < 0, indices.astype(INT64) + static(self.size), indices)


@dataclass(frozen=True)
class Lookup(Gather, name="lookup"):
    """Its indices are checked, and end in an axis of size 1 for each later one of the table: they broadcast."""

    def _own_axes(self, table_rank: int, indices_rank: int) -> int:
        return indices_rank - (table_rank - 1 - self.axis)

    def infer(self, data: Shape, indices: Shape) -> Shape:
        return super().infer(data, Shape(INT64, indices.dims[: self._own_axes(data.rank, indices.rank)]))

    def evaluate(self, data: Array, indices: Array) -> Array:
        return super().evaluate(data, indices.reshape(indices.shape[: self._own_axes(data.ndim, indices.ndim)]))


def is_table(at: Instruction) -> bool:
    """Whether only lookups read it, so that its dimensions have nothing to do with the chain's."""
    return bool(at.readers) and all(isinstance(x.op, Lookup) and x.inputs[0] is at for x in at.readers)
