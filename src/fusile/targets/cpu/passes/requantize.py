"""A short way from integer sums to the next layer's bytes. In a shallow product it takes as long as the sums."""

from dataclasses import replace

import numpy as np

from fusile.ir.builtins import Literal
from fusile.ir.dtypes import FLOAT32, INT8, UINT8, Array, finite_range, is_integer
from fusile.ir.module import Instruction, Module
from fusile.ops.fused import Fused
from fusile.ops.pointwise import Add, Clip, Convert, Div, Mul, Relu, Round, Sub
from fusile.ops.quantize import QuantizeLinear
from fusile.passes.rewriting import constant_data, rewrite, rule, scalar_value
from fusile.targets.cpu.ops.packed_quantized import RoundToByte

_DEEPEST = 4  # a product's scale, its bias, a residual and an activation


@rule(QuantizeLinear)
def _round_to_byte(at: Instruction) -> Instruction | None:
    x, scale, *zero = at.inputs
    if at.dtype not in (INT8, UINT8) or not x.dtype == scale.dtype == FLOAT32:
        return None
    return RoundToByte()(Div()(x, scale), zero[0] if zero else Literal(np.zeros((), at.dtype))())


def round_to_bytes(module: Module) -> None:
    """Gives identical results, in fewer instructions than `rewrite_quantization` would."""
    rewrite(module, [_round_to_byte])


def _is_whole(x: Instruction) -> bool:
    if isinstance(x.op, Sub) and isinstance(x.inputs[1].op, Literal):
        x = x.inputs[0]
    return isinstance(x.op, Convert) and is_integer(x.inputs[0].dtype)


def _divided(x: Instruction, divisor: Array, depth: int = _DEEPEST) -> Instruction | None:
    """`x / divisor` with no division left for the run, if `x` is made of scaled integers and constants."""
    if isinstance(x.op, Literal):
        with np.errstate(over="ignore"):
            quotient = x.op.data / divisor
        return Literal(quotient)() if np.isfinite(quotient).all() else None
    if len(x.readers) > 1 or not depth:
        return None
    if isinstance(x.op, Mul) and _is_whole(x.inputs[0]) and isinstance(x.inputs[1].op, Literal):
        factor = _divided(x.inputs[1], divisor)
        return factor and x.reading(x.inputs[0], factor)
    if not isinstance(x.op, Add | Relu | Clip):
        return None
    parts = [part for operand in x.inputs if (part := _divided(operand, divisor, depth - 1))]
    return x.reading(*parts) if len(parts) == len(x.inputs) else None


@rule(RoundToByte)
def _merge_scales(at: Instruction) -> Instruction | None:
    match at.inputs:
        case [Instruction(Div(), [x, scale]), zero] if (data := constant_data(scale)) is not None and (data > 0).all():
            steps = _divided(x, data.reshape(()) if data.size == 1 else data)
            return at.op(steps, zero) if steps and steps.dims == at.dims else None
    return None


def merge_scales(module: Module) -> None:
    """The scale of a result joins the constants that made it of integers, as in ONNX's own QLinear operators."""
    rewrite(module, [_merge_scales])


@rule(Sub)
def _stay_float(at: Instruction) -> Instruction | None:
    match at.inputs:
        case [Instruction(Convert(), [Instruction(RoundToByte(), [steps, added])]), taken] if at.dtype == steps.dtype:
            if (zero := scalar_value(added)) is not None and zero == scalar_value(taken) and steps.dims == at.dims:
                low, high = (Literal(np.array(limit - int(zero), at.dtype))() for limit in finite_range(added.dtype))
                return Round()(Clip()(steps, low, high))
    return None


@rule(Fused)
def _skip_bytes(at: Instruction) -> Instruction | None:
    assert isinstance(at.op, Fused)
    if not any(isinstance(step.op, RoundToByte) for step in at.op.body):
        return None
    body = at.op.body.copy()
    return replace(at.op, body=body)(*at.inputs) if rewrite(body, [_stay_float]) else None


def skip_unstored_bytes(module: Module) -> None:
    """A Q/DQ pair that has ended up inside one kernel only has to round."""
    rewrite(module, [_skip_bytes])
