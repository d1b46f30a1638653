"""How the kernel of a chain walks its elements. A *row* is all those that one result of a reduction stands for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from fusile.ir.module import Instruction
from fusile.ir.shape import Dims, Shape, broadcast_dims
from fusile.ops.fused import Fused


@dataclass(frozen=True)
class Rows:
    dims: Dims
    order: list[int]  # the axes that are longer than 1, as the largest operand has them in memory
    reduced: list[int]

    @classmethod
    def of(cls, op: Fused, result: Shape, operands: Sequence[Shape]) -> Self:
        """The tensors may be parts of those that the body was made for."""
        dims = broadcast_dims(result.dims, *(x.dims for x in operands))
        spread = [x.broadcast_to(dims) for x in [*operands, result]]
        leader = max(spread, key=lambda x: sum(stride != 0 for stride in x.strides))
        first = op.reductions[:1]
        reduced = [axis for at in first for axis, dim in enumerate(at.dims) if dim != at.inputs[0].dims[axis]]
        return cls(dims, [axis for axis in leader.order if dims[axis] != 1], reduced)

    @property
    def outer(self) -> list[int]:
        """The axes that tell rows apart, in order."""
        return [axis for axis in self.order if axis not in self.reduced]

    @property
    def inner(self) -> list[int]:
        return [axis for axis in self.order if axis in self.reduced]

    @property
    def lie_along_memory(self) -> bool:
        return bool(self.inner) and self.order[-1] in self.reduced

    def is_per_row(self, at: Instruction) -> bool:
        """Whether a value of the body is the same throughout a row."""
        lacking = len(self.dims) - len(at.dims)
        return all(axis < lacking or at.dims[axis - lacking] == 1 for axis in self.reduced)
