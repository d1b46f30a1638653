"""A *stage* is an instruction in the body of a kernel that runs other kernels, each on a part of its tensors."""

from dataclasses import dataclass

from fusile.ir.module import Instruction
from fusile.ops.fused import Fused
from fusile.targets.cpu.ops.packed import BlockedMatMul


@dataclass(frozen=True)
class Product:
    """A stage that is a matrix product, with or without an epilogue."""

    op: BlockedMatMul
    left: Instruction
    right: Instruction


def product_in(at: Instruction) -> Product | None:
    """Only if each of its two matrices has no other role in the stage."""
    inner, operands = at, at.inputs
    if isinstance(at.op, Fused) and at.op.anchor:
        inner, outer = at.op.anchor, dict(zip(at.op.body.parameters.values(), at.inputs, strict=True))
        operands = tuple(outer[x] for x in inner.inputs if len(x.readers) == 1)
    if not isinstance(inner.op, BlockedMatMul) or len(set(operands)) != 2:
        return None
    return Product(inner.op, *operands)
