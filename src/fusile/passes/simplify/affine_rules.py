"""Rules that fold constant scales and shifts, such as a batch norm's, into the convolution before them."""

import numpy as np

from fusile.ir.builtins import Literal
from fusile.ir.dims import all_static
from fusile.ir.dtypes import FLOAT32, FLOAT64, Array
from fusile.ir.module import Instruction
from fusile.ops.pointwise import Add, Div, Mul, Sub
from fusile.ops.window import Convolution
from fusile.passes.rewriting import rule


def _with_channel_constant(at: Instruction) -> tuple[Instruction, Array] | None:
    """For `x op c`, where nothing else reads x and c has one finite value for each channel: x and those values."""
    for x, other in (at.inputs, at.inputs[::-1])[: 1 + isinstance(at.op, Add | Mul)]:
        if isinstance(other.op, Literal) and len(x.readers) == 1 and x.dims == at.dims and x.shape.rank > 2:
            dims = (1,) * (x.shape.rank - other.shape.rank) + other.dims
            if all(dim == 1 for dim in (dims[0], *dims[2:])) and at.dtype in (FLOAT32, FLOAT64):
                values = other.op.data.reshape(all_static(dims[1:]))
                return (x, values) if np.isfinite(values).all() else None
    return None


def _convolution_and_bias(at: Instruction) -> tuple[Instruction, Array | None] | None:
    match at:
        case Instruction(Convolution(), [_, Instruction(Literal())]):
            return at, None
        case Instruction(Add()) if (found := _with_channel_constant(at)) and isinstance(found[0].op, Convolution):
            return found if isinstance(found[0].inputs[1].op, Literal) else None
    return None


@rule(Mul, Div)
def fold_scale(at: Instruction) -> Instruction | None:
    """(conv(x, w) + b) * s = conv(x, w * s) + b * s"""
    if not (scaled := _with_channel_constant(at)) or not (found := _convolution_and_bias(scaled[0])):
        return None
    (convolution, bias), scale = found, scaled[1]
    x, weights = convolution.inputs
    with np.errstate(all="ignore"):
        new_weights = at.op.evaluate(weights.op.evaluate(), scale[:, np.newaxis])
        new_bias = None if bias is None else at.op.evaluate(bias, scale)
    if not np.isfinite(new_weights).all():
        return None
    folded = convolution.reading(x, Literal(new_weights)())
    return folded if new_bias is None else Add()(folded, Literal(new_bias)())


@rule(Add, Sub)
def fold_shift(at: Instruction) -> Instruction | None:
    """A convolution's constant shifts become one addition."""
    if not (shifted := _with_channel_constant(at)) or not (found := _convolution_and_bias(shifted[0])):
        return None
    (convolution, bias), shift = found, shifted[1]
    if bias is None:
        return Add()(convolution, Literal(-shift)()) if isinstance(at.op, Sub) else None
    return Add()(convolution, Literal(at.op.evaluate(bias, shift))())


AFFINE_RULES = (fold_scale, fold_shift)
