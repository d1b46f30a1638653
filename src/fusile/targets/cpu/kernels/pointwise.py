"""Each pointwise operator on values in registers."""

import operator
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

from fusile.ir.builtins import Literal
from fusile.ir.dtypes import INT32, finite_range, working_type
from fusile.ir.module import Instruction, ancestors
from fusile.ir.op import Op
from fusile.ops import pointwise
from fusile.targets.cpu.codegen import mathlib
from fusile.targets.cpu.codegen.function import Function
from fusile.targets.cpu.codegen.pointer import rounded_to
from fusile.targets.cpu.codegen.tensor import Index, Tensor
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.ops.packed_quantized import RoundToByte


def _divide(a: Value, b: Value) -> Value:
    """The processor would trap on a division by zero, and on the lowest integer over -1."""
    if a.dtype.kind == "f":
        return a / b
    negates = b.equals(-1) & (a.dtype.kind == "i")
    return b.equals(0).select(0, negates.select(-a, a / (b.equals(0) | negates).select(1, b)))


def _remainder(a: Value, b: Value) -> Value:
    return a.libm("fmod", b) if a.dtype.kind == "f" else b.equals(0).select(0, a - _divide(a, b) * b)


def _integer_power(base: Value, exponent: Value) -> Value:
    """By repeated squaring. Only 1 and -1 have negative powers that are not 0, and for them parity decides."""
    k, negative = base.function, exponent < 0
    factor, bits = k.var(base), k.var(negative.select(exponent & 1, exponent))
    power = k.var(base.like(1).splat(max(base.lanes, exponent.lanes)))
    with k.forever() as leave_if:
        leave_if(~(bits.value > 0).any())
        power.value = (bits.value & 1).equals(1).select(power.value * factor.value, power.value)
        factor.value, bits.value = factor.value * factor.value, bits.value >> 1
    return (negative & ~abs(base).equals(1)).select(0, power.value)


def _shifts_all_out(count: Value) -> Value:
    return (count < 0) | (count >= 8 * count.dtype.itemsize)


def _maximum(a: Value, b: Value) -> Value:
    return b.is_nan().select(b, a.at_least(b)) if a.dtype.kind == "f" else a.at_least(b)


def _minimum(a: Value, b: Value) -> Value:
    return b.is_nan().select(b, a.at_most(b)) if a.dtype.kind == "f" else a.at_most(b)


def _sigmoid(x: Value) -> Value:
    return 1 / (1 + mathlib.exp(-x))


def _round_to_byte(steps: Value, zero: Value) -> Value:
    """NaN gives the lowest byte."""
    low, high = (limit - zero.convert(steps.dtype) for limit in finite_range(zero.dtype))
    return (steps > low).select(steps, low).at_most(high).nearest_integer() + zero.convert(INT32)


# The result is converted to the instruction's type afterwards.
EMITTERS: dict[type[Op], Callable[..., Value]] = {
    pointwise.Contiguous: lambda x: x,
    pointwise.Layout: lambda x: x,
    pointwise.Convert: lambda x: x,
    pointwise.Fill: lambda value, buffer: value,
    pointwise.Where: Value.select,
    pointwise.Clip: lambda x, low, high: _minimum(_maximum(x, low), high),
    pointwise.Add: operator.add,
    pointwise.Sub: operator.sub,
    pointwise.Mul: operator.mul,
    pointwise.Div: _divide,
    pointwise.Remainder: _remainder,
    pointwise.Pow: lambda x, y: x.libm("pow", y),
    pointwise.IntegerPow: _integer_power,
    pointwise.Max: _maximum,
    pointwise.Min: _minimum,
    pointwise.Neg: operator.neg,
    pointwise.Abs: abs,
    pointwise.Relu: lambda x: x.at_least(0),
    pointwise.Equal: Value.equals,
    pointwise.Less: operator.lt,
    pointwise.LessEqual: operator.le,
    pointwise.IsNaN: Value.is_nan,
    pointwise.And: operator.and_,
    pointwise.Or: operator.or_,
    pointwise.Xor: operator.xor,
    pointwise.Not: operator.invert,
    pointwise.ShiftLeft: lambda x, count: _shifts_all_out(count).select(0, x << count),
    pointwise.ShiftRight: lambda x, count: _shifts_all_out(count).select((x < 0).select(x.like(-1), 0), x >> count),
    pointwise.Floor: lambda x: x.intrinsic("floor"),
    pointwise.Ceil: lambda x: x.intrinsic("ceil"),
    pointwise.Round: lambda x: x.intrinsic("nearbyint"),
    pointwise.Sqrt: lambda x: x.intrinsic("sqrt"),
    pointwise.Exp: mathlib.exp,
    pointwise.Log: mathlib.log,
    pointwise.Expm1: mathlib.expm1,
    pointwise.Log1p: mathlib.log1p,
    pointwise.Sin: lambda x: x.libm("sin"),
    pointwise.Cos: lambda x: x.libm("cos"),
    pointwise.Atan: mathlib.atan,
    pointwise.Tanh: mathlib.tanh,
    pointwise.Erf: mathlib.erf,
    pointwise.Sigmoid: _sigmoid,
    RoundToByte: _round_to_byte,
}


def combine(op: Op, a: Value, b: Value) -> Value:
    """One step of a reduction or a pool."""
    return EMITTERS[type(op)](a, b)


def emit_chain(
    k: Function,
    wanted: Instruction,
    known: MutableMapping[Instruction, Value],
    sources: Mapping[Instruction, Tensor],
    index: Sequence[Index],
) -> Value:
    """Computes `wanted` at `index`. `sources` holds the parameters, and `known` remembers all that is computed."""
    for at in ancestors(wanted, stop=known.__contains__):
        if isinstance(at.op, Literal):
            number: Any = at.op.data.astype(working_type(at.dtype)).item()
            known[at] = k.constant(number, at.dtype)
        elif at in sources:
            known[at] = sources[at][index]
        else:
            result = EMITTERS[type(at.op)](*(known[operand] for operand in at.inputs))
            known[at] = rounded_to(result.convert(working_type(at.dtype)), at.dtype)
    return known[wanted]
