"""Vector float32 functions, within a few units in the last place. LLVM would call the C library lane by lane.

The coefficients are near-minimax fits of the relative error, lowest degree first.
"""

import math
from collections.abc import Sequence

from fusile.ir.dtypes import FLOAT32, INT32
from fusile.targets.cpu.codegen.value import Value

_LN2_HIGH = 355 / 512  # few bits, so that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def exp(x: Value) -> Value:
    """Results below 2e-38, at the edge of the denormals, become zero."""
    if x.dtype != FLOAT32:
        return x.libm("exp")
    x = x.at_least(-87.4).at_most(88.9)
    # Adding 1.5 * 2**23 rounds to an integer, and leaves it in the low bits, here with its bias.
    rounder = 1.5 * 2**_MANTISSA_BITS + (_EXPONENT_BIAS - 1)
    shifted = x.multiply_add(1 / math.log(2), rounder)
    exponent = shifted - rounder
    rest = exponent.multiply_add(-_LN2_LOW, exponent.multiply_add(-_LN2_HIGH, x))
    # Twice the series times half the power, because 2**128 has no float32.
    series = _polynomial(
        rest, [2 * c for c in (1, 1, 0.500000001, 0.16666577, 0.0416664649, 0.00836318311, 0.00139336541)]
    )
    return series * (shifted.bitcast(INT32) << _MANTISSA_BITS).bitcast(FLOAT32)


def exp_up_to_zero(x: Value) -> Value:
    """In fewer steps, for a softmax: within 2e-7 of the largest result, which is 1. Below -87.7, it is zero."""
    x, rounder = x.at_least(-88), 1.5 * 2**_MANTISSA_BITS + _EXPONENT_BIAS
    shifted = x.multiply_add(1 / math.log(2), rounder)
    rest = x.multiply_add(1 / math.log(2), rounder - shifted)
    series = _polynomial(rest, (1, 0.693146978, 0.240222421, 0.0555073374, 0.00967151281, 0.00132647272))
    return series * (shifted.bitcast(INT32) << _MANTISSA_BITS).bitcast(FLOAT32)


def log(x: Value) -> Value:
    if x.dtype != FLOAT32:
        return x.libm("log")
    denormal = x < 2.0**-126
    bits = denormal.select(x * 2.0**_MANTISSA_BITS, x).bitcast(INT32)
    exponent = (bits - 0x3F3504F3) >> _MANTISSA_BITS  # leaves a mantissa between sqrt(1/2) and sqrt(2)
    mantissa = (bits - (exponent << _MANTISSA_BITS)).bitcast(FLOAT32)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / n for n in (1, 3, 5, 7, 9)])  # of 2 * atanh
    power = denormal.select(exponent - _MANTISSA_BITS, exponent).convert(FLOAT32)
    result = power.multiply_add(_LN2_HIGH, power.multiply_add(_LN2_LOW, series))
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def expm1(x: Value) -> Value:
    if x.dtype != FLOAT32:
        return x.libm("expm1")
    series = x * _polynomial(x, [1 / math.factorial(n) for n in range(1, 9)])
    return (abs(x) < 0.5).select(series, exp(x) - 1)


def log1p(x: Value) -> Value:
    """What the sum with 1 rounds away is added back, times the logarithm's slope."""
    if x.dtype != FLOAT32:
        return x.libm("log1p")
    total = x + 1
    rough = log(total)
    return (abs(rough) < math.inf).select(rough + (x - (total - 1)) / total, rough)


def atan(x: Value) -> Value:
    """A series around the nearest multiple of 45 degrees."""
    if x.dtype != FLOAT32:
        return x.libm("atan")
    size = abs(x)
    flat, steep = size < math.tan(math.pi / 8), size > math.tan(3 * math.pi / 8)
    rest = flat.select(size, steep.select(-1, size - 1)) / flat.select(1, steep.select(size, size + 1))
    series = rest * _polynomial(rest * rest, [(-1) ** n / (2 * n + 1) for n in range(9)])
    return (series + flat.select(0, steep.select(x.like(math.pi / 2), math.pi / 4))).intrinsic("copysign", x)


def _saturating(x: Value, limit: float, numerator: Sequence[float], denominator: Sequence[float]) -> Value:
    """An odd rational function that is exactly 1 from `limit` on."""
    square = x * x
    ratio = x * _polynomial(square, numerator) / _polynomial(square, denominator)
    return (square >= limit * limit).select(x, ratio).at_least(-1).at_most(1)


def erf(x: Value) -> Value:
    if x.dtype != FLOAT32:
        return x.libm("erf")
    numerator = 1.12837915, 0.189667494, 0.0526681744, 0.00373837561, 0.000285063008, 2.06647007e-06
    return _saturating(x, 3.9, numerator, (1, 0.501421221, 0.113819238, 0.0149143361, 0.0011573836, 3.827003e-05))


def tanh(x: Value) -> Value:
    if x.dtype != FLOAT32:
        return x.libm("tanh")
    numerator = 1, 0.133810271, 0.00349558986, 2.06091093e-05, 1.33546956e-08
    return _saturating(x, 9, numerator, (1, 0.467143427, 0.0258769889, 0.000328563759, 7.77657295e-07))
