"""The matrix product."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dims import Size
from fusile.ir.dtypes import Array, working_type
from fusile.ir.guards import Guard
from fusile.ir.op import Op
from fusile.ir.shape import Dims, Shape, broadcast_dims, broadcast_guards
from fusile.ops.pointwise import number_type


class Anchor(Op):
    """An operator whose kernel can apply a chain of pointwise operators to each result before storing it."""


class Contraction(Anchor):
    """A matrix product or a convolution."""


@dataclass(frozen=True)
class MatMul(Contraction, name="matmul"):
    """Multiplies the last two axes. The axes before them broadcast.

    Each matrix on the right serves `repeat` neighbours on the left's third last axis, as in grouped attention heads.
    """

    repeat: int = 1

    def _stack(self, b: Shape) -> Dims:
        return b.dims[:-2] if self.repeat == 1 else (*b.dims[:-3], b.dims[-3] * self.repeat)

    def infer(self, a: Shape, b: Shape) -> Shape:
        if min(a.rank, b.rank) < 2 + (self.repeat != 1):
            raise FusileError(f"it takes matrices or stacks of them, not {a} and {b}")
        batch = broadcast_dims(a.dims[:-2], self._stack(b))
        return Shape(number_type(a, b), (*batch, a.dims[-2], b.dims[-1]))

    def requires(self, a: Shape, b: Shape) -> Iterator[Guard]:
        yield Guard(a.dims[-1], "==", b.dims[-2], "a matrix of {} columns cannot multiply one of {} rows")
        yield from broadcast_guards(broadcast_dims(a.dims[:-2], self._stack(b)), a.dims[:-2], self._stack(b))

    def evaluate(self, a: Array, b: Array) -> Array:
        wide = working_type(a.dtype)
        b = b if self.repeat == 1 else b.repeat(self.repeat, axis=-3)
        return np.asarray(a.astype(wide, copy=False) @ b.astype(wide, copy=False))

    def flops(self, result: Shape, a: Shape, b: Shape) -> Size:
        return 2 * result.elements * a.dims[-1]
