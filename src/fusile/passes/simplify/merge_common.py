"""Common subexpression elimination."""

from fusile.ir.control_op import ControlOp
from fusile.ir.module import Instruction, Module
from fusile.ir.op import Op
from fusile.passes.forget_buffers import forget_sharing
from fusile.passes.runner import takes_module


@takes_module
def merge_common_subexpressions(module: Module) -> None:
    """Of equal pure instructions on equal operands, the first serves for all."""
    forget_sharing(module)
    first: dict[tuple[Op, tuple[Instruction, ...]], Instruction] = {}
    for at in module:
        if (
            at.op.pure
            and not isinstance(at.op, ControlOp)
            and (kept := first.setdefault((at.op, at.inputs), at)) is not at
        ):
            module.substitute(at, kept)
