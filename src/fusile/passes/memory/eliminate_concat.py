"""Letting producers write straight into a concatenation."""

from itertools import pairwise

from fusile.ir.builtins import Allocate
from fusile.ir.dims import Size
from fusile.ir.module import Instruction, Module, ancestors
from fusile.ir.shape import Dims
from fusile.ops.indexing import Concat
from fusile.ops.memory import Join, Lowered, Written, redirect_result
from fusile.ops.pointwise import Contiguous
from fusile.ops.views import Reshape, Slice, Transpose, inverse_order
from fusile.passes.forget_buffers import forget_overwrites
from fusile.passes.memory.relayout import tolerates
from fusile.passes.runner import takes_module


@takes_module
def eliminate_concat(module: Module) -> None:
    """Each part's kernel gets a slice of the concat's buffer. A part that cannot move there is copied.

    Later concats go first, so that one which is itself a part passes the slice on to its own parts.
    """
    forget_overwrites(module)  # a part may no longer be overwritten once it lies in the concat
    plan = _Plan(module)
    concats = [(at, at.op.op) for at in module if isinstance(at.op, Lowered) and isinstance(at.op.op, Concat)]
    slots = {}
    for at, concat in reversed(concats):
        *parts, buffer = at.inputs
        at.op = Lowered(concat, pinned=True)
        module.set_inputs(at, [buffer])  # while the parts move, it has no say in their layouts
        starts = concat.starts([part.shape for part in parts])
        slots[at] = [_slot(buffer, concat.axis, start, end) for start, end in pairwise(starts)]
        for part, slot in zip(parts, slots[at], strict=True):
            source, target = _before_views(part, slot)
            if plan.can_write_into(target, source):
                plan.redirect(source, target)
        module.set_inputs(at, [*parts, buffer])
    for at, concat in concats:
        *parts, buffer = at.inputs
        for index, slot in enumerate(slots[at]):
            if not slot.module:
                parts[index] = Lowered(Contiguous(), pinned=True)(parts[index], slot)
        module.substitute(at, Join(concat.axis)(buffer, *parts))


def _slot(buffer: Instruction, axis: int, start: Size, end: Size) -> Instruction:
    """A slice of a slice is taken from the whole, so that views do not nest as deeply as concats do."""
    if isinstance(op := buffer.op, Slice) and op.axes == (axis,) and not op.steps:
        [buffer], start, end = buffer.inputs, op.starts[0] + start, op.starts[0] + end
    return Slice((axis,), (start,), (end,))(buffer)


def _before_views(part: Instruction, slot: Instruction) -> tuple[Instruction, Instruction]:
    """What a part is a rearrangement of, and the slot with that undone."""
    while isinstance(op := part.op, Reshape | Transpose) and part.viewed:
        undo = Transpose(inverse_order(op.order)) if isinstance(op, Transpose) else Reshape(part.viewed.dims)
        undone = undo(_with_dims(slot, part.dims))
        if not undone.viewed or undone.guards:
            break
        part, slot = part.viewed, undone
    return part, slot


def _with_dims(slot: Instruction, dims: Dims) -> Instruction:
    """A part may have other formulas for the sizes that a guard makes equal to its slot's."""
    axes = tuple(axis for axis, dim in enumerate(dims) if dim != slot.dims[axis])
    return Slice(axes, (0,) * len(axes), tuple(dims[axis] for axis in axes))(slot) if axes else slot


def _buffer_of(part: Instruction) -> Instruction:
    assert part.aliased
    return part.aliased


class _Plan:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.place = {at: index for index, at in enumerate(module)}
        self.bound_at = {dim.symbol: index for at, index in self.place.items() for dim in at.op.binds}

    def can_write_into(self, slot: Instruction, part: Instruction) -> bool:
        if not isinstance(part.op, Lowered | Written) or not isinstance(_buffer_of(part).op, Allocate):
            return False
        fastest = [axis for axis in part.shape.order if part.dims[axis] != 1][-1:]
        if any(slot.shape.strides[axis] != 1 for axis in fastest):
            return False  # the kernel would have to scatter its vectors
        symbols = (symbol for view in ancestors(slot) for symbol in view.op.symbols)
        if any(self.bound_at.get(symbol, -1) > self.place[part] for symbol in symbols):
            return False  # the buffer's size is not known by then
        moved = {at: [slot.shape if x is part else x.shape for x in at.inputs] for at in part.readers}
        return tolerates(moved, self.place, settled=True)

    def redirect(self, part: Instruction, slot: Instruction) -> None:
        own = _buffer_of(part)
        for view in ancestors(slot):
            if not view.module:
                self.place[self.module.insert(view, before=own)] = self.place[own]
            elif self.place[view] > self.place[own]:
                self.module.move(view, before=own)
                self.place[view] = self.place[own]
        redirect_result(part, slot)
