"""Rules for reading and writing at coordinates."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fusile.ir.builtins import Literal
from fusile.ir.dims import Size, at_most, typical
from fusile.ir.module import Instruction
from fusile.ops.indexing import Gather, Iota
from fusile.ops.matmul import MatMul
from fusile.ops.scatter import Pick, Scatter, point_dims
from fusile.ops.views import Broadcast, Reshape, Slice
from fusile.passes.rewriting import rule
from fusile.passes.simplify.axis_flow import Step, moved_before, steps_before

Selection = Callable[[Instruction, int], Instruction]  # of some places on an axis


def _counts_up_to(x: Instruction, length: Size) -> bool:
    """Along its last axis."""
    while isinstance(x.op, Broadcast | Reshape) and x.dims[-1:] == x.inputs[0].dims[-1:]:
        [x] = x.inputs
    if x.dims[-1:] != (length,) or x.shape.elements != length:
        return False
    if isinstance(x.op, Literal):
        return np.array_equal(x.op.data.ravel(), np.arange(x.op.data.size))
    return isinstance(x.op, Iota)


def _without_last_axis(x: Instruction) -> Instruction | None:
    """If it is the same all along that."""
    source = x.inputs[0] if isinstance(x.op, Broadcast) else x
    if source.dims[-1:] not in ((), (1,)):
        return None
    return Broadcast(x.dims[:-1])(Reshape(source.dims[:-1])(source))


@rule(Pick, Scatter)
def move_whole_rows(at: Instruction) -> Instruction | None:
    """PyTorch spells `x[rows]` with an index for each element. A coordinate that only counts along its axis can go."""
    tensors = 1 + isinstance(at.op, Scatter)
    *others, last = coordinates = at.inputs[tensors:]
    length = at.inputs[0].dims[len(others)]
    if not others or not at_most(1, length) or not _counts_up_to(last, length):
        return None
    kept = [narrow for x in others if (narrow := _without_last_axis(x))]
    if (
        len(kept) < len(others)
        or point_dims([x.shape for x in kept]) != point_dims([x.shape for x in coordinates])[:-1]
    ):
        return None
    return at.op(*at.inputs[:tensors], *kept)


def _selected_early(
    y: Instruction, axis: int, select: Selection, allowed: Callable[[Step], bool] = lambda step: True
) -> Instruction | None:
    length = select(y, axis).dims[axis]
    if y.dims[axis] == 1 or 2 * typical(length) > typical(y.dims[axis]):
        return None
    steps = list(steps_before(y, axis, allowed))
    return moved_before(steps, select, length) if any(isinstance(step.at.op, MatMul) for step in steps) else None


@rule(Gather)
def gather_rows_first(at: Instruction) -> Instruction | None:
    """Products need not compute the rows that nothing reads, such as the logits of all tokens but the last."""
    assert isinstance(at.op, Gather)
    (y, indices), axis = at.inputs, at.op.axis
    listed = Reshape((indices.shape.elements,))(indices) if indices.shape.rank != 1 else indices
    # The error for a bad index names the axis, so that must keep its number.
    fewer = _selected_early(y, axis, lambda x, _: at.reading(x, listed), lambda step: {*step.axes} <= {axis, None})
    return fewer if not fewer or listed is indices else Reshape(at.dims)(fewer)


@rule(Slice)
def slice_rows_first(at: Instruction) -> Instruction | None:
    """Likewise. A classifier reads one token, so its last layer needs the others only as keys and values."""
    assert isinstance(at.op, Slice)
    op = at.op
    if len(op.axes) != 1:
        return None
    return _selected_early(at.inputs[0], op.axes[0], lambda x, axis: at.reading(x, op=replace(op, axes=(axis,))))


INDEXING_RULES = (move_whole_rows, gather_rows_first, slice_rows_first)
