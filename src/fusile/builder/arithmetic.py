"""Arithmetic that the IR has no single operator for."""

import math

from fusile.builder.precision import computed_wide
from fusile.builder.value import Value, apply, constant, from_sizes, where
from fusile.ir.dims import at_most
from fusile.ir.dtypes import FLOAT64, INT64, is_float, is_integer, is_signed, working_type
from fusile.ops import pointwise


@computed_wide
def erf(x: Value) -> Value:
    return apply(pointwise.Erf(), x)


def sign(x: Value) -> Value:
    return where(x > 0, 1, where(x < 0, -1, x) if is_signed(x.dtype) else x)


def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    x = x.astype(working_type(x.dtype))  # some narrow types have no infinity to compare with
    if detect_negative and detect_positive:
        return abs(x).equals(math.inf)
    if detect_negative or detect_positive:
        return x.equals(math.inf if detect_positive else -math.inf)
    return constant(False).broadcast(*x.dims)


def modulo(a: Value, b: Value, *, fmod: int = 0) -> Value:
    """The result has the divisor's sign, or with `fmod` the dividend's."""
    if not fmod and a.sizes is not None and b.sizes is not None and all(at_most(1, size) for size in b.sizes.flat):
        return from_sizes(a.sizes % b.sizes, a.dtype)
    rest = apply(pointwise.Remainder(), a, b)
    if fmod or not is_signed(a.dtype):
        return rest
    moved = where(apply(pointwise.Xor(), rest < 0, b < 0), rest + b, rest)
    return where(rest.equals(0), where(b < 0, b.like(-0.0), 0) if is_float(a.dtype) else 0, moved)


def power(x: Value, y: Value) -> Value:
    if is_integer(x.dtype) and is_integer(y.dtype):
        common = x.dtype if x.dtype == y.dtype else INT64
        return apply(pointwise.IntegerPow(), x.astype(common), y.astype(common)).astype(x.dtype)
    common = x.dtype if x.dtype == y.dtype else working_type(x.dtype) if is_float(x.dtype) else FLOAT64
    return apply(pointwise.Pow(), x.astype(common), y.astype(common)).astype(x.dtype)
