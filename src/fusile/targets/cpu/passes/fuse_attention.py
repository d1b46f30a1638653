"""Attention as one kernel that never stores the score matrix.

Whatever its spelling, attention is by now a product, a chain that reduces along rows, and another product.
"""

from dataclasses import dataclass

from fusile.ir.builtins import Literal
from fusile.ir.module import Instruction, Module
from fusile.ops.fused import Fused
from fusile.ops.reduce import Reduce
from fusile.passes.fuse.grouping import enclosed
from fusile.passes.rewriting import rewrite, rule
from fusile.targets.cpu.ops.packed import BlockedMatMul
from fusile.targets.cpu.ops.strip_attention import Attention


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


def _reduces_rows(at: Instruction) -> bool:
    if not isinstance(at.op, Fused) or at.op.anchor:
        return False
    return {inner.op.axes for inner in at.op.body if isinstance(inner.op, Reduce)} == {(at.shape.rank - 1,)}


@rule(BlockedMatMul, Fused)
def _attend(last: Instruction) -> Instruction | None:
    if not (mixing := product_in(last)) or not _reduces_rows(middle := mixing.left) or len(middle.readers) != 1:
        return None
    for first in middle.inputs:
        scoring = product_in(first)
        if not scoring or len(first.readers) != 1 or scoring.op.repeat != mixing.op.repeat:
            continue
        alike = first.dims == middle.dims and first.dims[:-1] == last.dims[:-1]
        # Weights would have to be read again for each strip.
        if alike and not any(isinstance(each.right.op, Literal) for each in (scoring, mixing)):
            return enclosed([first, middle, last], lambda body: Attention(body, last.shape.order))
    return None


def fuse_attention(module: Module) -> None:
    rewrite(module, [_attend])
