"""Compiling the bodies of loops and branches, and giving them room in the arena around them."""

from collections.abc import Callable
from dataclasses import replace

from fusile.ir.builtins import Allocate, Parameter, Place
from fusile.ir.dims import maximum
from fusile.ir.dtypes import UINT8
from fusile.ir.module import Instruction, Module
from fusile.ir.op import Op
from fusile.ir.shape import Shape
from fusile.ops.control import Branch, Control
from fusile.passes.memory.allocation_model import AllocationModel
from fusile.passes.runner import Pass, run_passes


def lower_bodies(module: Module, model: AllocationModel, body_passes: Callable[[bool], list[Pass]]) -> None:
    """A body's arena becomes its last parameter, and so one more buffer for `plan_memory` to place outside."""
    for at in module:
        if isinstance(at.op, Control):
            own = model.controls(at)

            def lowered(body: Module, own: bool = own) -> Module:
                run_passes(body := body.copy(_as_argument), body_passes(own))
                return body

            op = at.op.with_bodies(lowered)
            module.substitute(at, op(*(_with_room(at, op) if own else at.inputs)))


def _as_argument(op: Op) -> Op:
    return replace(op, shape=op.shape.as_standard(), donated=False) if isinstance(op, Parameter) else op


def _with_room(at: Instruction, op: Control) -> list[Instruction]:
    """A branch that is not taken may be absurd at the call's sizes, so only a fixed arena moves out of one."""
    outer = set() if isinstance(op, Branch) else {symbol for x in at.inputs for symbol in x.shape.symbols}
    arenas = [[x for x in body if _is_arena(x) and x.shape.symbols <= outer][:1] for body in op.modules]
    if not any(arenas):
        return list(at.inputs)
    room = Allocate(Shape(UINT8, [maximum(0, *(arena.dims[0] for found in arenas for arena in found))]))()
    operands = [*at.inputs, room]
    if isinstance(op, Branch):
        operands.insert(1 + len(op.then.parameters), room)
    for body, found in zip(op.modules, arenas, strict=True):
        parameter = body.insert(Parameter("#arena", room.shape, donated=True)(), before=next(iter(body)))
        for arena in found:
            for place in list(arena.readers):
                body.set_inputs(place, [parameter])
            body.remove(arena)
    return operands


def _is_arena(at: Instruction) -> bool:
    return isinstance(at.op, Allocate) and any(isinstance(reader.op, Place) for reader in at.readers)
