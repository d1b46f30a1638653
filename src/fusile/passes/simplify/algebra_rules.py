"""Rules of arithmetic. Each keeps infinities, NaN and the sign of zero."""

import numpy as np

from fusile.ir.builtins import Literal
from fusile.ir.dtypes import is_float, working_type
from fusile.ir.module import Instruction
from fusile.ops.pointwise import Add, Convert, Div, Exp, Fill, Mul, Pow, Sub
from fusile.ops.reduce import Reduce, ReduceMax, ReduceSum, Softmax
from fusile.ops.views import Broadcast, Reshape
from fusile.passes.rewriting import rule, scalar_value


@rule(Add, Sub, Mul, Div, Pow)
def drop_neutral_operand(at: Instruction) -> Instruction | None:
    """Adding 0.0 is not neutral, since it turns -0.0 into 0.0."""
    neutral = np.array(-0.0 if isinstance(at.op, Add) else 0 if isinstance(at.op, Sub) else 1).astype(at.dtype)
    for x, other in (at.inputs, at.inputs[::-1])[: 1 + isinstance(at.op, Add | Mul)]:
        if (value := scalar_value(other)) is not None and Literal(value) == Literal(neutral):
            return Broadcast(at.dims)(x)
    return None


@rule(Add)
def shrink_uniform_term(at: Instruction) -> Instruction | None:
    """Exporters spell the lack of a mask as a matrix of zeros."""
    x, term = at.inputs
    if not isinstance(term.op, Literal) or term.shape.rank < 2 or x.dims != at.dims or term.op.data.size < 2:
        return None
    first = np.array(term.op.data.flat[0], term.dtype)
    return at.op(x, Literal(first)()) if Literal(np.broadcast_to(first, term.op.data.shape)) == term.op else None


@rule(Pow)
def multiply_small_powers(at: Instruction) -> Instruction | None:
    x, exponent = at.inputs
    if (power := scalar_value(exponent)) is None or power not in (2, 3):
        return None
    wide = Convert(working_type(x.dtype))(x)
    square = Mul()(wide, wide)
    return Broadcast(at.dims)(Convert(x.dtype)(square if power == 2 else Mul()(square, wide)))


@rule(Convert)
def drop_idle_convert(at: Instruction) -> Instruction | None:
    """A conversion to the same type, or there and back through a float that holds every value."""
    [x] = at.inputs
    if x.dtype == at.dtype:
        return x
    match x:
        case Instruction(Convert(wide), [source]) if source.dtype == at.dtype and is_float(at.dtype):
            return source if wide.kind == "f" and wide.itemsize > max(at.dtype.itemsize, 2) else None
    return None


@rule(Reduce)
def drop_unit_axes(at: Instruction) -> Instruction | None:
    """An axis of size 1 has nothing to reduce. The others are put in order, so that equal reductions compare equal."""
    assert isinstance(at.op, Reduce)
    [x] = at.inputs
    axes = tuple(sorted(axis for axis in at.op.axes if x.dims[axis] != 1))
    if not axes:
        return x
    return type(at.op)(axes)(x) if axes != at.op.axes else None


@rule(Softmax)
def spell_out_softmax(at: Instruction) -> Instruction:
    assert isinstance(at.op, Softmax)
    x, axes = Convert(working_type(at.dtype))(*at.inputs), (at.op.axis,)
    powers = Exp()(Sub()(x, ReduceMax(axes)(x)))
    scale = Div()(Literal(np.ones((), x.dtype))(), ReduceSum(axes)(powers))
    return Convert(at.dtype)(Mul()(powers, scale))


@rule(Fill)
def fill_by_broadcast(at: Instruction) -> Instruction:
    """The buffer gives only a shape."""
    return Broadcast(at.dims)(Reshape(())(Convert(at.dtype)(at.inputs[0])))


ALGEBRA_RULES = (
    drop_neutral_operand,
    shrink_uniform_term,
    multiply_small_powers,
    drop_idle_convert,
    drop_unit_axes,
    spell_out_softmax,
    fill_by_broadcast,
)
