"""What the lowering passes need to know of a target."""

from collections.abc import Callable
from dataclasses import dataclass

from fusile.ir.module import Instruction


def _plain_numbers(at: Instruction) -> bool:
    return at.op.pure and not at.op.binds and all(x.is_numeric for x in (*at.result_shapes, *at.input_shapes))


@dataclass(frozen=True)
class AllocationModel:
    space: str = "host"  # where the target's buffers live
    offload_copy: bool = False  # whether values are copied between the host and that space
    has_kernel: Callable[[Instruction], bool] = _plain_numbers  # other instructions allocate their own results
    reads_device: Callable[[Instruction], bool] = lambda at: False  # has no kernel, yet wants its operands there
    controls: Callable[[Instruction], bool] = lambda at: False  # a loop or a branch that needs no host
    resident: Callable[[Instruction], bool] = lambda at: False  # a parameter or a result that lies in that space


HOST = AllocationModel()
