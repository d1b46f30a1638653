"""The passes that begin and end the list of both targets."""

from collections.abc import Callable, Container
from functools import partial

from fusile import passes
from fusile.ir.dtypes import DType
from fusile.ir.module import Instruction
from fusile.ops.indexing import Concat
from fusile.passes.forget_buffers import forget_buffers
from fusile.passes.memory.allocation_model import AllocationModel
from fusile.passes.memory.inplace import Priority, default_priority
from fusile.passes.memory.lower_bodies import lower_bodies
from fusile.passes.runner import Pass
from fusile.passes.simplify.loops import hoist_invariants

FIRST_PASSES: tuple[Pass, ...] = (forget_buffers, passes.specialize, hoist_invariants)


def gets_buffer(has_kernel: Callable[[Instruction], bool], types: Container[DType]) -> Callable[[Instruction], bool]:
    """A concat needs no kernel of its own: `eliminate_concat` turns it into its parts'."""
    return lambda at: has_kernel(at) or (isinstance(at.op, Concat) and at.dtype in types)


def last_passes(
    model: AllocationModel, body_passes: Callable[[bool], list[Pass]], priority: Priority = default_priority
) -> list[Pass]:
    """`body_passes` gives the whole list for a body, by whether the target itself runs its loop or branch."""
    return [
        partial(lower_bodies, model=model, body_passes=body_passes),
        passes.auto_contiguous,
        partial(passes.lowering, model=model),
        passes.eliminate_contiguous,
        partial(passes.replace_allocate, model=model),
        passes.adjust_allocation,
        passes.eliminate_concat,
        partial(passes.inplace, priority=priority),
        passes.plan_memory,
    ]
