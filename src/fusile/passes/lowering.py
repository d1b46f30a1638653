"""Giving each kernel the buffer for its result."""

from fusile.ir.builtins import Allocate, Literal
from fusile.ir.module import Instruction, Module
from fusile.ops.memory import CopyFromDevice, CopyToDevice, Lowered
from fusile.passes.allocation_model import HOST, AllocationModel


def lowering(module: Module, model: AllocationModel = HOST) -> None:
    """Wraps each instruction that has a kernel in `lowered`, with a new allocation as its last operand."""
    module.seal()
    for at in module:
        if not isinstance(at.op, Literal) and not at.aliased and model.has_kernel(at):
            module.substitute(at, Lowered(at.op)(*at.inputs, Allocate(at.shape)()))
    if model.offload_copy:
        _copy_in(module)
        _copy_out(module)


def _copy_in(module: Module) -> None:
    place = {at: index for index, at in enumerate(module)}
    for parameter in module.parameters.values():
        if readers := sorted(parameter.readers, key=place.__getitem__):
            first = readers[0]
            if isinstance(first.op, Lowered):
                first = first.inputs[-1]  # a kernel and its buffer stay together
            copy = module.insert(CopyToDevice()(parameter, Allocate(parameter.shape)()), before=first)
            for reader in readers:
                module.set_inputs(reader, [copy if operand is parameter else operand for operand in reader.inputs])


def _copy_out(module: Module) -> None:
    copies: list[Instruction] = [module.insert(CopyFromDevice()(result)) for result in module.results]
    module.set_inputs(module.seal(), copies)
