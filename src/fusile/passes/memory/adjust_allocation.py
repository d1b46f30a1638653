"""Repairing buffers after layouts have changed."""

from dataclasses import replace

from fusile.ir.builtins import Buffer
from fusile.ir.module import Module
from fusile.ops.memory import Lowered
from fusile.passes.runner import takes_module


@takes_module
def adjust_allocation(module: Module) -> None:
    """Gives each kernel whose result no longer has its buffer's layout a buffer that does."""
    for at in module:
        if (
            isinstance(at.op, Lowered)
            and at.op.result_count == 1
            and not at.shape.same_layout((buffer := at.inputs[-1]).shape)
        ):
            assert isinstance(buffer.op, Buffer), "a kernel that writes into a view is pinned to that view's layout"
            module.substitute(buffer, replace(buffer.op, shape=at.shape)(*buffer.inputs))
