"""The part of the rows that one task takes through several stages."""

from collections.abc import Sequence
from dataclasses import dataclass

from fusile.ir.dims import Size
from fusile.ir.module import Instruction
from fusile.targets.cpu.codegen.tensor import Tensor
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.ops.packed import PackedMatMul
from fusile.targets.cpu.ops.stages import product_in


@dataclass(frozen=True)
class Strip:
    """A range on each axis but the last, and the index of the matrices that those rows are multiplied by."""

    starts: Sequence[Value]
    lengths: Sequence[Size]
    matrix: Sequence[Value]

    def of(self, x: Tensor) -> Tensor:
        return _part(x, self.starts, self.lengths, 1)

    def operand(self, stage: Instruction, x: Instruction, whole: Tensor) -> Tensor:
        if (product := product_in(stage)) and x is product.right:
            return _part(whole, self.matrix, [1] * len(self.matrix), 3 if isinstance(product.op, PackedMatMul) else 2)
        return whole if product and x in product.factors else self.of(whole)


def _part(x: Tensor, starts: Sequence[Value], lengths: Sequence[Size], whole_axes: int) -> Tensor:
    """A slice of the axes before the last `whole_axes`, but for those that are broadcast."""
    axes = reversed(range(len(x.dims) - whole_axes))
    for axis, start, length in zip(axes, reversed(starts), reversed(lengths), strict=False):
        if x.dims[axis] != 1:
            x = x.part(axis, start, length)
    return x
