"""Rules that drop, merge and move views."""

from fusile.ir.builtins import Literal
from fusile.ir.module import Instruction
from fusile.ops.indexing import Concat
from fusile.ops.matmul import MatMul
from fusile.ops.pointwise import Copy, Fill, Pointwise
from fusile.ops.views import Broadcast, Identity, Reshape, Reverse, Slice, Transpose
from fusile.passes.rewriting import rule, scalar_value


@rule(Identity, Reshape, Broadcast, Slice, Transpose, Reverse)
def drop_idle_view(at: Instruction) -> Instruction | None:
    """A view that shows its operand as it is."""
    [x] = at.inputs
    match at.op:
        case Transpose(order):
            idle = order == tuple(range(len(order)))
        case Reverse(axes):
            idle = all(x.dims[axis] == 1 for axis in axes)
        case _:
            idle = at.dims == x.dims
    return x if idle else None


@rule(Transpose)
def merge_transposes(at: Instruction) -> Instruction | None:
    """Two permutations compose into one."""
    match at:
        case Instruction(Transpose(outer), [Instruction(Transpose(inner), [x])]):
            return Transpose(tuple(inner[axis] for axis in outer))(x)
    return None


@rule(Reshape, Broadcast)
def keep_last_dims(at: Instruction) -> Instruction | None:
    """Of two reshapes, or two broadcasts, the second alone decides."""
    [inner] = at.inputs
    return at.op(*inner.inputs) if type(inner.op) is type(at.op) else None


@rule(Concat)
def drop_empty_parts(at: Instruction) -> Instruction | None:
    assert isinstance(at.op, Concat)
    filled = [part for part in at.inputs if part.dims[at.op.axis] != 0] or at.inputs[:1]
    if len(filled) == 1:
        return filled[0]
    return at.op(*filled) if len(filled) < len(at.inputs) else None


@rule(Pointwise)
def broadcast_last(at: Instruction) -> Instruction | None:
    """Pointwise operators broadcast by themselves, and may then have fewer elements to compute."""
    if isinstance(at.op, Copy | Fill) or not any(isinstance(operand.op, Broadcast) for operand in at.inputs):
        return None
    narrow = at.op(*(operand.inputs[0] if isinstance(operand.op, Broadcast) else operand for operand in at.inputs))
    return Broadcast(at.dims)(narrow)


@rule(Pointwise)
def rearrange_last(at: Instruction) -> Instruction | None:
    """With scalars alone beside it, an operator can go before a transpose or a reshape, and fuse with the producer."""
    tensors = {operand for operand in at.inputs if scalar_value(operand) is None}
    if len(tensors) != 1 or isinstance(at.op, Copy | Fill):
        return None
    [view] = tensors
    if not isinstance(view.op, Transpose | Reshape) or len(view.readers) > 1 or view.dims != at.dims:
        return None
    scalars = (scalar_value(operand) for operand in at.inputs)
    return view.reading(at.op(*(view.inputs[0] if value is None else Literal(value)() for value in scalars)))


@rule(MatMul)
def share_repeated_matrices(at: Instruction) -> Instruction | None:
    """Exporters copy each key and value head for the query heads of its group. The product can share them instead."""
    a, b = at.inputs[:2]
    source, turned = b, False
    while source.inputs and source.inputs[0].shape.rank > 2 and at.op == MatMul():
        [x], rank = source.inputs[:1], source.shape.rank
        if source.op == Transpose((*range(rank - 2), rank - 1, rank - 2)):
            source, turned = x, not turned
        elif isinstance(source.op, Reshape) and source.dims[-2:] == x.dims[-2:]:
            source = x
        elif isinstance(source.op, Broadcast) and x.dims == source.shape.resized(-3, 1).dims and source is not b:
            repeat, heads = source.dims[-3], b.dims[-3:-2]
            if (
                not isinstance(repeat, int)
                or repeat < 2
                or not heads
                or heads != a.dims[-3:-2]
                or heads[0] % repeat != 0
            ):
                return None
            shared, rank = Reshape((*b.dims[:-3], heads[0] // repeat, *x.dims[-2:]))(x), b.shape.rank
            return MatMul(repeat)(a, Transpose((*range(rank - 2), rank - 1, rank - 2))(shared) if turned else shared)
        else:
            break
    return None


VIEW_RULES = (
    share_repeated_matrices,
    drop_idle_view,
    merge_transposes,
    keep_last_dims,
    drop_empty_parts,
    broadcast_last,
    rearrange_last,
)
