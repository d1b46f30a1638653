"""Undoing later passes, so that a program on which a user has run them can go through earlier ones."""

from fusile.ir.builtins import Allocate, Element, Place
from fusile.ir.module import Instruction, Module
from fusile.ir.shape import TupleShape
from fusile.ops.fused import Fused
from fusile.ops.indexing import Concat
from fusile.ops.memory import (
    CopyFromDevice,
    CopyToDevice,
    InPlace,
    Join,
    Lowered,
    Written,
    operands_of,
    redirect_result,
    unwrapped,
)
from fusile.passes.rewriting import rewrite, rule


@rule(InPlace)
def _out_of_place(at: Instruction) -> Instruction:
    return unwrapped(at.op)(*at.inputs)


@rule(Lowered, Written, Join, CopyToDevice, CopyFromDevice)
def _without_buffer(at: Instruction) -> Instruction:
    match at:
        case Instruction(Lowered(op)):
            return op(*operands_of(at))
        case Instruction(Written(index), [_, kernel]):
            return Element(index)(kernel)
        case Instruction(Join(axis), [_, *parts]):
            return Concat(axis)(*parts)
    return at.inputs[0]


@rule(Fused, Element)
def _unfused(value: Instruction) -> Instruction | None:
    """Each of several results gets a copy of the steps that it needs, for `simplify` to merge."""
    at, index = (value.inputs[0], value.op.index) if isinstance(value.op, Element) else (value, 0)
    if not isinstance(at.op, Fused) or isinstance(value.shape, TupleShape):
        return None
    outer = dict(zip(at.op.body.parameters.values(), at.inputs, strict=True))
    for inner in at.op.body:
        if inner not in outer:
            outer[inner] = inner.op(*(outer[operand] for operand in inner.inputs))
    return outer[at.op.body.results[index]]


def forget_buffers(module: Module) -> None:
    """Leaves plain operators, for a target to choose its own kernels and their buffers."""
    rewrite(module, [_out_of_place, _without_buffer, _unfused])


def forget_overwrites(module: Module) -> None:
    rewrite(module, [_out_of_place])
    for at in module:
        if isinstance(at.op, Written) and at.inputs[0] in operands_of(kernel := at.inputs[1]):
            redirect_result(at, module.insert(Allocate(at.shape)(), before=kernel))


def forget_sharing(module: Module) -> None:
    """For a pass that merges, moves or copies values, which is sound only while each has memory of its own."""
    if any(isinstance(at.op, Join | Place) for at in module):
        rewrite(module, [_out_of_place, _without_buffer])
    else:
        forget_overwrites(module)
