"""Operators on each element. Operands are promoted as PyTorch promotes them."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from fusile.builder import activations, arithmetic, trigonometry
from fusile.builder.value import Value, apply, where
from fusile.errors import FusileError
from fusile.frontends.torch.registry import imports
from fusile.frontends.torch.site import Number, Site, typed
from fusile.ir.dtypes import BOOL, FLOAT64, INT64, is_float, working_type
from fusile.ops import pointwise
from fusile.ops.conversions import BitCast


def _op(name: str) -> Callable[..., Value]:
    return partial(apply, getattr(pointwise, name)())


def _trunc(x: Value) -> Value:
    return where(x < 0, _op("Ceil")(x), _op("Floor")(x))


def _rounding(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: function(x) if is_float(x.dtype) else x


def _is_nan(x: Value) -> Value:
    return ~x.equals(x)


def _has_sign_bit(x: Value) -> Value:
    return (apply(BitCast(INT64), x.astype(FLOAT64)) if is_float(x.dtype) else x.astype(INT64)) < 0


def _with_sign_of(x: Value, other: Value) -> Value:
    return where(_has_sign_bit(other), -abs(x), abs(x))


def _atan2(y: Value, x: Value) -> Value:
    alike = abs(y).equals(abs(x))  # two zeros and two infinities have no quotient
    acute = _op("Atan")(where(alike, (~x.equals(0)).astype(x.dtype), abs(y / x)))
    return _with_sign_of(where(_has_sign_bit(x), math.pi - acute, acute), y)


def _floor_divide(a: Value, b: Value) -> Value:
    """Python's: it fits the remainder, where rounding the quotient down might not."""
    rest = arithmetic.modulo(a, b, fmod=1)
    behind = ~rest.equals(0) & _op("Xor")(rest < 0, b < 0)
    quotient = (a - rest) / b - behind.astype(a.dtype)
    return where(b.equals(0), a / b, _op("Round")(quotient)) if is_float(a.dtype) else quotient


_UNARY: dict[str, Callable[[Value], Value]] = {
    **{name.lower(): _op(name) for name in ("Abs", "Neg", "Relu", "Sqrt", "Exp", "Expm1", "Log", "Log1p")},
    **{name.lower(): _op(name) for name in ("Sin", "Cos", "Atan", "Tanh", "Erf", "Sigmoid")},
    **{name.lower(): _rounding(_op(name)) for name in ("Floor", "Ceil", "Round")},
    **{
        name: getattr(trigonometry, name) for name in ("tan", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh")
    },
    "trunc": _rounding(_trunc),
    "sign": lambda x: where(_is_nan(x), 0, arithmetic.sign(x)),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "exp2": lambda x: _op("Pow")(x.like(2), x),
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "silu": activations.swish,
    "mish": activations.mish,
    "hardswish": activations.hard_swish,
    "hardsigmoid": partial(activations.hard_sigmoid, alpha=1 / 6),
}
_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "mul.Tensor mul.Scalar": operator.mul,
    "div.Tensor div.Scalar": operator.truediv,
    "floor_divide": _floor_divide,
    "fmod.Tensor fmod.Scalar": partial(arithmetic.modulo, fmod=1),
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": arithmetic.modulo,
    "maximum clamp_min clamp_min.Tensor": Value.at_least,
    "minimum clamp_max clamp_max.Tensor": Value.at_most,
    "fmax": lambda a, b: where(_is_nan(a) | (a < b), b, a),
    "fmin": lambda a, b: where(_is_nan(a) | (a > b), b, a),
    "atan2": _atan2,
    "copysign.Tensor copysign.Scalar": _with_sign_of,
    "pow.Scalar pow.Tensor_Tensor": arithmetic.power,
    "_prelu_kernel": activations.parametric_relu,
    "__lshift__.Scalar __lshift__.Tensor bitwise_left_shift.Tensor": _op("ShiftLeft"),
    "__rshift__.Scalar __rshift__.Tensor bitwise_right_shift.Tensor": _op("ShiftRight"),
}
_COMPARISONS: dict[str, Callable[[Value, Value], Value]] = {
    "eq": Value.equals,
    "ne": lambda a, b: ~a.equals(b),
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
}


def _unary(function: Callable[[Value], Value], site: Site, x: Value) -> Value:
    return function(*site.promoted(x))


def _binary(function: Callable[[Value, Value], Value], site: Site, a: Number, b: Number) -> Value:
    return function(*site.promoted(a, b))


def _compare(function: Callable[[Value, Value], Value], site: Site, a: Value, b: Number) -> Value:
    dtype = site.compared_type()
    return function(*site.promoted(typed(a, dtype), typed(b, dtype), dtype=dtype))


def _on_bits(function: Callable[[Value, Value], Value], site: Site, a: Number, b: Number) -> Value:
    return function(typed(a, site.dtype), typed(b, site.dtype))


for _name, _of_one in _UNARY.items():
    imports(_name)(partial(_unary, _of_one))
for _names, _of_two in _BINARY.items():
    imports(*_names.split())(partial(_binary, _of_two))
for _name, _of_two in _COMPARISONS.items():
    imports(f"{_name}.Tensor", f"{_name}.Scalar")(partial(_compare, _of_two))
for _name in ("and", "or", "xor"):
    imports(f"bitwise_{_name}.Tensor", f"bitwise_{_name}.Scalar", f"logical_{_name}")(
        partial(_on_bits, _op(_name.title()))
    )


@imports("bitwise_not", "logical_not")
def invert(site: Site, x: Value) -> Value:
    return ~x.astype(site.dtype)


def _scaled(x: Value, factor: Any) -> Value:
    return x if isinstance(factor, int | float) and factor == 1 else x * typed(factor, x.dtype)


@imports("add.Tensor", "add.Scalar")
def add(site: Site, a: Number, b: Number, alpha: Number) -> Value:
    a, b = site.promoted(a, b)
    return a + _scaled(b, alpha)


@imports("sub.Tensor", "sub.Scalar")
def subtract(site: Site, a: Number, b: Number, alpha: Number) -> Value:
    a, b = site.promoted(a, b)
    return a - _scaled(b, alpha)


@imports("div.Tensor_mode", "div.Scalar_mode")
def divide(site: Site, a: Number, b: Number, rounding: str | None) -> Value:
    a, b = site.promoted(a, b)
    return _floor_divide(a, b) if rounding == "floor" else _rounding(_trunc)(a / b) if rounding else a / b


@imports("pow.Tensor_Scalar")
def power(site: Site, x: Value, exponent: Number) -> Value:
    """The same exponents as in PyTorch are spelled out."""
    x, wide_exponent = site.promoted(x, exponent)
    spelled = {1: x, 2: x * x, 3: x * x * x}
    if isinstance(exponent, int | float) and exponent in spelled:
        return spelled[int(exponent)]
    if isinstance(exponent, int | float) and is_float(x.dtype) and exponent in (0.5, -0.5, -1, -2):
        magnitude = x.sqrt() if abs(exponent) == 0.5 else spelled[int(-exponent)]
        return magnitude if exponent > 0 else 1 / magnitude
    return arithmetic.power(x, wide_exponent)


@imports("clamp", "clamp.Tensor", "hardtanh")
def clamp(site: Site, x: Value, low: Number | None, high: Number | None) -> Value:
    [x] = site.promoted(x)
    x = x if low is None else x.at_least(*site.promoted(low))
    return x if high is None else x.at_most(*site.promoted(high))


@imports("round.decimals")
def round_to_decimals(site: Site, x: Value, decimals: int) -> Value:
    [x], scale = site.promoted(x), 10.0 ** abs(decimals)
    return _op("Round")(x * scale) / scale if decimals >= 0 else _op("Round")(x / scale) * scale


@imports("isnan")
def is_nan(x: Value) -> Value:
    return _is_nan(x.astype(working_type(x.dtype)))


@imports("isinf")
def is_inf(x: Value) -> Value:
    return arithmetic.is_inf(x) if is_float(x.dtype) else _is_nan(x)


imports("signbit")(_has_sign_bit)


@imports("where.self")
def choose(site: Site, condition: Value, a: Number, b: Number) -> Value:
    return where(condition.astype(BOOL), typed(a, site.dtype), typed(b, site.dtype))


@imports("masked_fill.Scalar", "masked_fill.Tensor")
def masked_fill(site: Site, x: Value, mask: Value, value: Number) -> Value:
    return choose(site, mask, value, x)


@imports("gelu")
def gelu(x: Value, approximate: str) -> Value:
    return activations.gelu(x, approximate=approximate)


@imports("leaky_relu")
def leaky_relu(site: Site, x: Value, slope: Number) -> Value:
    return activations.parametric_relu(*site.promoted(x, slope))


@imports("elu")
def elu(site: Site, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    [x] = site.promoted(x)
    return _scaled(where(x > 0, x, alpha * _op("Expm1")(_scaled(x, input_scale))), scale)


@imports("softplus")
def softplus(site: Site, x: Value, beta: float, threshold: float) -> Value:
    [x] = site.promoted(x)
    return where(_scaled(x, beta) > threshold, x, _scaled(activations.softplus(_scaled(x, beta)), 1 / beta))


@imports("view.dtype")
def reinterpret(site: Site, x: Value) -> Value:
    if x.dtype.itemsize != site.dtype.itemsize:
        raise FusileError("the two types differ in size")
    return x if x.dtype == site.dtype else apply(BitCast(site.dtype), x)
