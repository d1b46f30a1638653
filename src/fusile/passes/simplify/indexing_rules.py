"""Rules for reading and writing at coordinates."""

import numpy as np

from fusile.ir.builtins import Literal
from fusile.ir.dims import Size, at_most, typical
from fusile.ir.module import Instruction
from fusile.ops.indexing import Gather, Iota
from fusile.ops.matmul import MatMul
from fusile.ops.pointwise import Add
from fusile.ops.quantized_products import DequantizingMatMul
from fusile.ops.scatter import Pick, Scatter, point_dims
from fusile.ops.views import Broadcast, Reshape, Slice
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


def _with_rows(y: Instruction, select: Instruction) -> Instruction | None:
    """A product by one matrix, perhaps with a bias, on the rows that `select` takes of it."""
    if len(y.readers) > 1:
        return None
    match y:
        case Instruction(Add(), terms):
            bias, x = sorted(terms, key=lambda term: term.shape.rank)
            fewer = _with_rows(x, select) if bias.shape.rank <= 1 and x.dims == y.dims else None
            return fewer and y.reading(fewer, bias)
        case Instruction(MatMul(repeat=1), [a, b, *others]) if type(y.op) in (MatMul, DequantizingMatMul):
            return y.reading(select.reading(a, *select.inputs[1:]), b, *others) if b.shape.rank == 2 else None
    return None


@rule(Gather, Slice)
def select_rows_first(at: Instruction) -> Instruction | None:
    """A product need not compute the rows that nothing reads, such as the logits of all tokens but the last."""
    assert isinstance(at.op, Gather | Slice)
    y, axes = at.inputs[0], (at.op.axis,) if isinstance(at.op, Gather) else at.op.axes
    if y.shape.rank - 1 in axes or at.shape.rank < 2 or typical(at.shape.elements) >= typical(y.shape.elements):
        return None
    return _with_rows(y, at)


INDEXING_RULES = (move_whole_rows, select_rows_first)
