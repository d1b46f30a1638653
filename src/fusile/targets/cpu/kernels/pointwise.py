"""Each pointwise operator on values in registers."""

import math
import operator
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import ml_dtypes
import numpy as np

from fusile.ir.builtins import Literal
from fusile.ir.dims import Size
from fusile.ir.dtypes import FLOAT32, INT32, DType, finite_range, working_type
from fusile.ir.module import Instruction, ancestors
from fusile.ir.op import Op
from fusile.ir.shape import Shape
from fusile.ops import pointwise
from fusile.ops.conversions import BitCast
from fusile.targets.common.pointwise import Primitives, integer_power, number_in, squaring_step
from fusile.targets.cpu.codegen import mathlib
from fusile.targets.cpu.codegen.function import Function
from fusile.targets.cpu.codegen.pointer import flushed_to_bfloat16, rounded_to
from fusile.targets.cpu.codegen.tensor import Index, Tensor
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.ops.float8 import RoundToFloat8
from fusile.targets.cpu.ops.flush import FlushToBfloat16
from fusile.targets.cpu.ops.lookup import Lookup, is_table
from fusile.targets.cpu.ops.packed_quantized import RoundToByte


def _natural_power(base: Value, exponent: Value) -> Value:
    k = Function.of(base)
    power, factor, bits = k.var(base.like(1).splat(max(base.lanes, exponent.lanes))), k.var(base), k.var(exponent)
    with k.forever() as leave_if:
        leave_if(~(bits.value > 0).any())
        power.value, factor.value, bits.value = squaring_step(power.value, factor.value, bits.value)
    return power.value


def _maximum(a: Value, b: Value) -> Value:
    """With `b` in place of the constant, LLVM would compare and blend, and a reduction would wait for both."""
    return b.is_nan().select(math.nan, a.at_least(b)) if a.dtype.kind == "f" else a.at_least(b)


def _minimum(a: Value, b: Value) -> Value:
    return b.is_nan().select(math.nan, a.at_most(b)) if a.dtype.kind == "f" else a.at_most(b)


def _round_to_byte(steps: Value, zero: Value) -> Value:
    """NaN gives the lowest byte."""
    low, high = (limit - zero.convert(steps.dtype) for limit in finite_range(zero.dtype))
    return (steps > low).select(steps, low).at_most(high).nearest_integer() + zero.convert(INT32)


def _round_to_float8(x: Value, dtype: DType) -> Value:
    """Adding a number whose last place is one step of `dtype` rounds the rest away, with ties to even."""
    narrow, wide = ml_dtypes.finfo(dtype), np.finfo(FLOAT32)
    binade = x.binade().at_least(float(narrow.smallest_normal))
    large = binade * (1.5 * 2.0 ** (wide.nmant - narrow.nmant))
    nearest = (x.rounded() + large) - large
    return nearest.intrinsic("copysign", x) if np.signbit(float(dtype.type(-0.0))) else nearest


EMITTERS: dict[type[Op], Callable[..., Value]] = {
    **Primitives(operator.truediv, lambda a, b: a.libm("fmod", b), _maximum, _minimum, mathlib.exp).emitters(),
    pointwise.Pow: lambda x, y: x.libm("pow", y),
    pointwise.IntegerPow: partial(integer_power, natural_power=_natural_power),
    pointwise.Relu: lambda x: x.at_least(0),
    pointwise.Less: operator.lt,
    pointwise.LessEqual: operator.le,
    pointwise.Floor: lambda x: x.intrinsic("floor"),
    pointwise.Ceil: lambda x: x.intrinsic("ceil"),
    pointwise.Round: lambda x: x.intrinsic("nearbyint"),
    pointwise.Sqrt: lambda x: x.intrinsic("sqrt"),
    pointwise.Log: mathlib.log,
    pointwise.Expm1: mathlib.expm1,
    pointwise.Log1p: mathlib.log1p,
    pointwise.Sin: lambda x: x.libm("sin"),
    pointwise.Cos: lambda x: x.libm("cos"),
    pointwise.Atan: mathlib.atan,
    pointwise.Tanh: mathlib.tanh,
    pointwise.Erf: mathlib.erf,
    BitCast: Value.bitcast,
    FlushToBfloat16: flushed_to_bfloat16,
    RoundToByte: _round_to_byte,
    RoundToFloat8: _round_to_float8,
}


def combine(op: Op, a: Value, b: Value) -> Value:
    """One step of a reduction or a pool."""
    return EMITTERS[type(op)](a, b)


@dataclass(frozen=True, eq=False)
class Table(Tensor):
    """A lookup's result as it would be if all indices were 0. Each 1 in an index moves an element by `step`."""

    step: Size = 0

    @staticmethod
    def of(lookup: Instruction, table: Tensor) -> "Table":
        assert isinstance(lookup.op, Lookup)
        axis, strides = lookup.op.axis, table.shape.strides
        still = (*strides[:axis], *[0] * (lookup.shape.rank + 1 - len(strides)), *strides[axis + 1 :])
        return Table(table.kernel, table.pointer, Shape(table.dtype, lookup.dims, still), step=strides[axis])

    def moved(self, index: Value) -> Tensor:
        return replace(self, pointer=self.pointer + index * self.step)


def emit_chain(
    k: Function,
    wanted: Instruction,
    known: MutableMapping[Instruction, Value],
    sources: Mapping[Instruction, Tensor],
    index: Sequence[Index],
) -> Value:
    """Computes `wanted` at `index`. `known` remembers all that is computed.

    `sources` holds the parameters, but for a table, in whose place it has each of its lookups.
    """
    for at in ancestors(wanted, stop=lambda at: at in known or is_table(at)):
        if isinstance(at.op, Literal):
            known[at] = k.constant(number_in(at.op), at.dtype)
        elif isinstance(source := sources.get(at), Table):
            known[at] = source.moved(known[at.inputs[1]])[index]
        elif source is not None:
            known[at] = source[index]
        else:
            attributes = at.op.attributes if isinstance(at.op, BitCast | RoundToFloat8) else {}
            result = EMITTERS[type(at.op)](*(known[operand] for operand in at.inputs), **attributes)
            known[at] = rounded_to(result.convert(working_type(at.dtype)), at.dtype)
    return known[wanted]
