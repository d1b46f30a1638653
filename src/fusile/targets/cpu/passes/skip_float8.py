"""Keeping the rounding of eight-bit floats, without storing any."""

import numpy as np

from fusile.ir.builtins import Literal
from fusile.ir.dtypes import FLOAT32, finite_range, is_float
from fusile.ir.module import Instruction, Module
from fusile.ops.pointwise import Add, Clip, Div, Mul
from fusile.ops.quantize import DequantizeLinear, QuantizeLinear
from fusile.passes.quantize.quantized_operands import behind_views, constant_of
from fusile.passes.rewriting import rewrite, rule
from fusile.targets.cpu.ops.float8 import RoundToFloat8


def _only_scales(at: Instruction) -> bool:
    x, scale, *zero = at.inputs
    known = (constant_of(each) for each in zero)
    return scale.dtype == FLOAT32 and x.dims == at.dims and all(z is not None and not z.any() for z in known)


@rule(DequantizeLinear)
def _round_trip(at: Instruction) -> Instruction | None:
    levels, views = behind_views(at.inputs[0])
    if not (isinstance(levels.op, QuantizeLinear) and is_float(levels.dtype) and levels.dtype.itemsize == 1):
        return None
    (x, scale, *zero), (low, high) = levels.inputs, finite_range(levels.dtype)
    if x.dtype != FLOAT32 or low != -high or not (_only_scales(levels) and _only_scales(at)):
        return None
    nought, *limits = (Literal(np.array(number, FLOAT32))() for number in (0, low, high))
    steps = Add()(Div()(x, scale), nought) if zero else Div()(x, scale)  # a zero point turns -0 into 0
    steps = RoundToFloat8(levels.dtype)(Clip()(steps, *limits))
    for view in views:
        steps = view(steps)
    return Mul()(steps, at.inputs[1])


def skip_float8(module: Module) -> None:
    """A Q/DQ pair becomes float32 arithmetic, which fuses into the kernel that makes its input."""
    rewrite(module, [_round_trip])
