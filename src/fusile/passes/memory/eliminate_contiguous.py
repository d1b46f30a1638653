"""Dropping the copies that no reader needs."""

from fusile.ir.module import Instruction, Module
from fusile.ops.memory import unwrapped
from fusile.ops.pointwise import Contiguous
from fusile.passes.forget_buffers import forget_sharing
from fusile.passes.memory.relayout import tolerates
from fusile.passes.runner import takes_module


@takes_module
def eliminate_contiguous(module: Module) -> None:
    """Lets each reader of a `contiguous` read its source instead, if it and all that follows accept that layout."""
    forget_sharing(module)
    place = {at: index for index, at in enumerate(module)}
    for at in place:
        copies = [operand for operand in dict.fromkeys(at.inputs) if isinstance(unwrapped(operand.op), Contiguous)]
        if copies and not _bypass(module, at, copies, place) and len(copies) > 1:
            for copy in copies:
                _bypass(module, at, [copy], place)


def _bypass(module: Module, reader: Instruction, copies: list[Instruction], place: dict[Instruction, int]) -> bool:
    inputs = [operand.inputs[0] if operand in copies else operand for operand in reader.inputs]
    if not tolerates({reader: [operand.shape for operand in inputs]}, place):
        return False
    module.set_inputs(reader, inputs)
    for copy in copies:
        if copy.module and not copy.readers:
            module.remove(copy)
    return True
