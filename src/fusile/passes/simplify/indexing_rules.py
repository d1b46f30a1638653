"""Rules for reading and writing at coordinates."""

import numpy as np

from fusile.ir.builtins import Literal
from fusile.ir.dims import Size, at_most
from fusile.ir.module import Instruction
from fusile.ops.indexing import Iota
from fusile.ops.scatter import Pick, Scatter, point_dims
from fusile.ops.views import Broadcast, Reshape
from fusile.passes.rewriting import rule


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


INDEXING_RULES = (move_whole_rows,)
