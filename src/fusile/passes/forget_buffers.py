"""Undoing lowering, so that a program on which a user has run passes can be compiled like any other."""

from fusile.ir.module import Instruction, Module
from fusile.ops.indexing import Concat
from fusile.ops.memory import CopyFromDevice, CopyToDevice, InPlace, Join, Lowered
from fusile.passes.rewriting import rewrite, rule


@rule(Lowered, InPlace, Join, CopyToDevice, CopyFromDevice)
def _plain(at: Instruction) -> Instruction:
    match at:
        case Instruction(Lowered(op), [*operands, _]) | Instruction(InPlace(op), [*operands]):
            return op(*operands)
        case Instruction(Join(axis), [_, *parts]):
            return Concat(axis)(*parts)
    return at.inputs[0]


def forget_buffers(module: Module) -> None:
    """Rewrites merge and move values freely, which is sound only while nothing is overwritten."""
    rewrite(module, [_plain])
