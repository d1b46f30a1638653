"""Spelling out the quantize operators."""

import numpy as np

from fusile.ir.builtins import Literal
from fusile.ir.dtypes import DType, is_integer
from fusile.ir.module import Instruction, Module
from fusile.ops.pointwise import Add, Clip, Convert, Div, Mul, Round, Sub
from fusile.ops.quantize import DequantizeLinear, QuantizeLinear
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


@takes_module
def rewrite_quantization(module: Module) -> None:
    """Replaces `quantizelinear` and `dequantizelinear` with plain arithmetic that gives identical results."""
    forget_sharing(module)
    rewrite(module, [_quantize, _dequantize])
