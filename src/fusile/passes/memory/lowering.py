"""Giving each kernel the buffer for its result."""

from fusile.ir.builtins import Allocate, Element, Literal
from fusile.ir.module import Instruction, Module
from fusile.ops.memory import Lowered, Written
from fusile.passes.memory.allocation_model import HOST, AllocationModel
from fusile.passes.memory.device_copies import insert_device_copies
from fusile.passes.runner import takes_module


@takes_module
def lowering(module: Module, model: AllocationModel = HOST) -> None:
    """Wraps each instruction that has a kernel in `lowered`, with a new allocation for each of its results."""
    module.seal()
    for at in module:
        if at.module and not isinstance(at.op, Literal) and not at.aliased and model.has_kernel(at):
            _lower(module, at)
    if model.offload_copy:
        insert_device_copies(module, model)


def _lower(module: Module, at: Instruction) -> None:
    buffers = [Allocate(shape)() for shape in at.result_shapes]
    module.substitute(at, kernel := Lowered(at.op)(*at.inputs, *buffers))
    for reader in list(kernel.readers):
        if isinstance(reader.op, Element):
            written = Written(reader.op.index)(buffers[reader.op.index], kernel)
            module.substitute(reader, module.insert(written, module.after(kernel), reader.origins))
