"""Spelling out the quantize operators."""

import numpy as np

from fusile.ir.builtins import Literal
from fusile.ir.dims import ceil_divide
from fusile.ir.dtypes import FLOAT32, DType, is_integer
from fusile.ir.module import Instruction, Module
from fusile.ops.indexing import Concat
from fusile.ops.pointwise import Abs, Add, Clip, Convert, Div, Max, Mul, Round, Sub
from fusile.ops.quantize import DequantizeLinear, QuantizeLinear, RoundInBlocks
from fusile.ops.reduce import ReduceMax
from fusile.ops.views import Broadcast, Reshape, Slice
from fusile.passes.forget_buffers import forget_sharing
from fusile.passes.rewriting import rewrite, rule
from fusile.passes.runner import takes_module


def _as(dtype: DType, x: Instruction) -> Instruction:
    return x if x.dtype == dtype else Convert(dtype)(x)


@rule(QuantizeLinear)
def _quantize(at: Instruction) -> Instruction:
    x, scale, *zero = at.inputs
    wide = QuantizeLinear.sum_type(scale.dtype, at.dtype)
    steps = _as(wide, Div()(_as(scale.dtype, x), scale))
    if is_integer(at.dtype):
        steps = Round()(steps)
    if zero:
        steps = Add()(steps, _as(wide, *zero))
    low, high = (Literal(np.array(limit, wide))() for limit in QuantizeLinear.limits(at.dtype))
    return _as(at.dtype, Clip()(steps, low, high))


@rule(DequantizeLinear)
def _dequantize(at: Instruction) -> Instruction:
    x, scale, *zero = at.inputs
    wide = DequantizeLinear.product_type(x.dtype, scale.dtype)
    steps = Sub()(_as(wide, x), _as(wide, *zero)) if zero else _as(wide, x)
    return _as(at.dtype, Mul()(steps, _as(wide, scale)))


def rounded_in_blocks(x: Instruction, block: int) -> Instruction:
    """`round_in_blocks`, spelled out."""
    *rows, depth = x.dims
    numbers = 0, RoundInBlocks.limit, RoundInBlocks.least_scale
    zero, limit, least = (Literal(np.array(number, FLOAT32))() for number in numbers)
    count = ceil_divide(depth, block)
    whole = x if count * block == depth else Concat(-1)(x, Broadcast((*rows, count * block - depth))(zero))
    blocks = Reshape((*rows, count, block))(whole)
    scales = Max()(Div()(ReduceMax((-1,))(Abs()(blocks)), limit), least)
    rounded = Reshape((*rows, count * block))(Mul()(Round()(Div()(blocks, scales)), scales))
    return rounded if whole is x else Slice((len(rows),), (0,), (depth,))(rounded)


@rule(RoundInBlocks)
def _round_in_blocks(at: Instruction) -> Instruction:
    assert isinstance(at.op, RoundInBlocks)
    return rounded_in_blocks(at.inputs[0], at.op.block)


@takes_module
def rewrite_quantization(module: Module) -> None:
    """Replaces `quantizelinear`, `dequantizelinear` and `round_in_blocks` with plain arithmetic, to the same bits."""
    forget_sharing(module)
    rewrite(module, [_quantize, _dequantize, _round_in_blocks])
