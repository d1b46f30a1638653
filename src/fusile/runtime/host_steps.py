"""Telling which of a lowered module's instructions NumPy computes, for want of a kernel."""

from collections.abc import Callable, Iterable

from fusile.ir.builtins import Buffer, Element, Literal, Parameter, Return
from fusile.ir.module import Instruction, Module
from fusile.ir.op import ControlOp, Transfer
from fusile.ops.custom import Custom
from fusile.ops.memory import unwrapped
from fusile.ops.sizes import Inspection
from fusile.runtime.bodies import Body


def needs_kernel(at: Instruction) -> bool:
    """Control flow, reading a size and the user's own operators leave nothing for a kernel to do."""
    exempt = Parameter | Literal | Return | Buffer | Element | Inspection | ControlOp | Custom | Transfer
    return not (at.viewed or isinstance(unwrapped(at.op), exempt))


def host_steps_of(module: Module, is_kernel: Callable[[Instruction], bool], bodies: Iterable[Body]) -> list[str]:
    own = (at.describe() for at in module if needs_kernel(at) and not is_kernel(at))
    return list(dict.fromkeys([*own, *(step for body in bodies for step in body.executable.host_steps)]))
