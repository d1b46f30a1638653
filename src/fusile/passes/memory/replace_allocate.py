"""Handing the buffers to the target."""

from fusile.ir.builtins import Allocate, OutputParameter
from fusile.ir.module import Module
from fusile.passes.memory.aliases import Aliases
from fusile.passes.memory.allocation_model import HOST, AllocationModel
from fusile.passes.runner import takes_module


@takes_module
def replace_allocate(module: Module, model: AllocationModel = HOST) -> None:
    """A buffer that a result fills becomes an output parameter, and any other one of the target's allocations."""
    module.seal()
    root = Aliases.of(module).root
    filled = {root[result] for result in module.results if result.shape.elements == root[result].shape.elements}
    for at in module:
        if isinstance(at.op, Allocate):
            new = OutputParameter(at.shape) if at in filled else Allocate(at.shape, model.space)
            if new != at.op:
                module.substitute(at, new())
