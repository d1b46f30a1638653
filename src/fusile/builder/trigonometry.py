"""The circular and hyperbolic functions that the IR lacks, in forms that neither cancel nor overflow early."""

import math

from fusile.builder.precision import computed_wide
from fusile.builder.value import Value, apply, where
from fusile.ops.pointwise import Atan, Cos, Expm1, Log1p, Sin

_HUGE = 2.0**28  # from here on, x * x + 1 rounds to x * x even in float64


@computed_wide
def tan(x: Value) -> Value:
    return apply(Sin(), x) / apply(Cos(), x)


@computed_wide
def asin(x: Value) -> Value:
    return apply(Atan(), x / ((1 - x) * (1 + x)).sqrt())


@computed_wide
def acos(x: Value) -> Value:
    return 2 * apply(Atan(), ((1 - x) / (1 + x)).sqrt())


def _half_exp(x: Value) -> Value:
    """exp(x) / 2, which is still finite where exp(x) no longer is."""
    root = (x * 0.5).exp()
    return (root * 0.5) * root


def _odd(x: Value, of_magnitude: Value) -> Value:
    return where(x < 0, -of_magnitude, of_magnitude)


@computed_wide
def sinh(x: Value) -> Value:
    size = abs(x)
    return _odd(x, _half_exp(size) * -apply(Expm1(), size * -2))


@computed_wide
def cosh(x: Value) -> Value:
    half = _half_exp(abs(x))
    return half + 0.25 / half


@computed_wide
def asinh(x: Value) -> Value:
    size, square = abs(x), x * x
    moderate = apply(Log1p(), size + square / (1 + (1 + square).sqrt()))
    return _odd(x, where(size > _HUGE, size.log() + math.log(2), moderate))


@computed_wide
def acosh(x: Value) -> Value:
    excess = x - 1
    moderate = apply(Log1p(), excess + excess.sqrt() * (x + 1).sqrt())
    return where(x > _HUGE, x.log() + math.log(2), moderate)


@computed_wide
def atanh(x: Value) -> Value:
    size = abs(x)
    return _odd(x, 0.5 * apply(Log1p(), 2 * size / (1 - size)))
