"""Giving each kernel the buffer for its result."""

from fusile.ir.builtins import Allocate, Literal
from fusile.ir.module import Module
from fusile.ops.memory import Lowered
from fusile.passes.memory.allocation_model import HOST, AllocationModel
from fusile.passes.memory.device_copies import insert_device_copies
from fusile.passes.runner import takes_module


@takes_module
def lowering(module: Module, model: AllocationModel = HOST) -> None:
    """Wraps each instruction that has a kernel in `lowered`, with a new allocation as its last operand."""
    module.seal()
    for at in module:
        if not isinstance(at.op, Literal) and not at.aliased and model.has_kernel(at):
            module.substitute(at, Lowered(at.op)(*at.inputs, Allocate(at.shape)()))
    if model.offload_copy:
        insert_device_copies(module, model)
