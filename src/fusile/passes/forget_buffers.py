"""Undoing later passes, so that a program on which a user has run them can go through earlier ones."""

from fusile.ir.builtins import Place
from fusile.ir.module import Instruction, Module
from fusile.ops.fused import Fused
from fusile.ops.indexing import Concat
from fusile.ops.memory import CopyFromDevice, CopyToDevice, InPlace, Join, Lowered, unwrapped
from fusile.passes.rewriting import rewrite, rule


@rule(InPlace)
def _out_of_place(at: Instruction) -> Instruction:
    return unwrapped(at.op)(*at.inputs)


@rule(Lowered, Join, CopyToDevice, CopyFromDevice)
def _without_buffer(at: Instruction) -> Instruction:
    match at:
        case Instruction(Lowered(op), [*operands, _]):
            return op(*operands)
        case Instruction(Join(axis), [_, *parts]):
            return Concat(axis)(*parts)
    return at.inputs[0]


@rule(Fused)
def _unfused(at: Instruction) -> Instruction:
    assert isinstance(at.op, Fused)
    outer = dict(zip(at.op.body.parameters.values(), at.inputs, strict=True))
    for inner in at.op.body:
        if inner not in outer:
            outer[inner] = inner.op(*(outer[operand] for operand in inner.inputs))
    return outer[at.op.body.results[0]]


def forget_buffers(module: Module) -> None:
    """Leaves plain operators, for a target to choose its own kernels and their buffers."""
    rewrite(module, [_out_of_place, _without_buffer, _unfused])


def forget_overwrites(module: Module) -> None:
    rewrite(module, [_out_of_place])


def forget_sharing(module: Module) -> None:
    """For a pass that merges, moves or copies values, which is sound only while each has memory of its own."""
    shared = any(isinstance(at.op, Join | Place) for at in module)
    rewrite(module, [_out_of_place, _without_buffer] if shared else [_out_of_place])
