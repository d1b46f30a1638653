"""The pointwise operators that mean the same on any target, in terms of a few that each target supplies."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

from fusile.ir.builtins import Literal
from fusile.ir.dtypes import is_float, working_type
from fusile.ir.op import Op
from fusile.ops import pointwise
from fusile.targets.common.values import V


@dataclass(frozen=True)
class Primitives(Generic[V]):
    quotient: Callable[[V, V], V]  # that of integers is rounded toward zero, and never asked to trap or overflow
    float_remainder: Callable[[V, V], V]
    maximum: Callable[[V, V], V]  # NaN if either is, as is `minimum`
    minimum: Callable[[V, V], V]
    exp: Callable[[V], V]

    def divide(self, a: V, b: V) -> V:
        """An integer over zero is zero, and the lowest one over -1 wraps."""
        if is_float(a.dtype):
            return self.quotient(a, b)
        if a.dtype.kind == "u":
            return b.equals(0).select(0, self.quotient(a, b.equals(0).select(1, b)))
        safe = (b.equals(0) | b.equals(-1)).select(1, b)
        return b.equals(0).select(0, b.equals(-1).select(-a, self.quotient(a, safe)))

    def remainder(self, a: V, b: V) -> V:
        return self.float_remainder(a, b) if is_float(a.dtype) else b.equals(0).select(0, a - self.divide(a, b) * b)

    def emitters(self) -> dict[type[Op], Callable[..., V]]:
        """A result is converted to the instruction's type afterwards."""
        return {
            pointwise.Contiguous: lambda x: x,
            pointwise.Layout: lambda x: x,
            pointwise.Convert: lambda x: x,
            pointwise.Fill: lambda value, buffer: value,
            pointwise.Where: lambda condition, chosen, otherwise: condition.select(chosen, otherwise),
            pointwise.Clip: lambda x, low, high: self.minimum(self.maximum(x, low), high),
            pointwise.Add: operator.add,
            pointwise.Sub: operator.sub,
            pointwise.Mul: operator.mul,
            pointwise.Div: self.divide,
            pointwise.Remainder: self.remainder,
            pointwise.Max: self.maximum,
            pointwise.Min: self.minimum,
            pointwise.Neg: operator.neg,
            pointwise.Abs: operator.abs,
            pointwise.Equal: lambda a, b: a.equals(b),
            pointwise.IsNaN: lambda x: x.is_nan(),
            pointwise.And: operator.and_,
            pointwise.Or: operator.or_,
            pointwise.Xor: operator.xor,
            pointwise.Not: operator.invert,
            pointwise.ShiftLeft: lambda x, count: _shifts_all_out(count).select(0, x << count),
            pointwise.ShiftRight: _shift_right,
            pointwise.Exp: self.exp,
            pointwise.Sigmoid: lambda x: 1 / (self.exp(-x) + 1),
        }


def _shifts_all_out(count: V) -> V:
    return (count < 0) | (count >= 8 * count.dtype.itemsize)


def _shift_right(x: V, count: V) -> V:
    return _shifts_all_out(count).select((x >> 8 * x.dtype.itemsize - 1) >> 1, x >> count)


def integer_power(base: V, exponent: V, natural_power: Callable[[V, V], V]) -> V:
    """Only 1 and -1 have negative powers that are not 0, and for them parity decides."""
    size, negative = (base < 0).select(-base, base), exponent < 0
    return (negative & ~size.equals(1)).select(0, natural_power(base, negative.select(exponent & 1, exponent)))


def squaring_step(power: V, factor: V, bits: V) -> tuple[V, V, V]:
    """Keeps `power * factor ** bits` as it is, and halves `bits`."""
    return (bits & 1).equals(1).select(power * factor, power), factor * factor, bits >> 1


def number_in(literal: Literal) -> Any:
    """The one element of a literal in a kernel's body, as Python's number."""
    return literal.data.astype(working_type(literal.data.dtype)).item()
