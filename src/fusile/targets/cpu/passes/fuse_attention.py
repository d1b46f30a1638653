"""Attention as one kernel that never stores the score matrix.

Whatever its spelling, attention is by now a product, a chain that reduces along rows, and another product.
"""

from fusile.ir.builtins import Literal
from fusile.ir.module import Instruction, Module
from fusile.ops.fused import Fused
from fusile.ops.reduce import Reduce
from fusile.passes.fuse.grouping import enclosed
from fusile.passes.rewriting import rewrite, rule
from fusile.targets.cpu.ops.packed import BlockedMatMul
from fusile.targets.cpu.ops.staged import StripAttention
from fusile.targets.cpu.ops.stages import product_in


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
            return enclosed([first, middle, last], lambda body: StripAttention(body, last.shape.order))
    return None


def fuse_attention(module: Module) -> None:
    rewrite(module, [_attend])
