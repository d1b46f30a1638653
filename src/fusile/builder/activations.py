"""Activation functions."""

import math

from fusile.builder.precision import computed_wide
from fusile.builder.reductions import first_hit, positions
from fusile.builder.value import Value, apply, where
from fusile.errors import FusileError
from fusile.ops import pointwise
from fusile.ops.reduce import Softmax

_MISH_IS_LINEAR = 20  # from here on, tanh(softplus(x)) rounds to 1 even in float64


def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return where(x < 0, x * alpha, x)


def parametric_relu(x: Value, slope: Value) -> Value:
    return where(x < 0, x * slope, x)


@computed_wide
def thresholded_relu(x: Value, *, alpha: float = 1) -> Value:
    return where(x > alpha, x, 0)


@computed_wide
def shrink(x: Value, *, bias: float = 0, lambd: float = 0.5) -> Value:
    return where(x < -lambd, x + bias, where(x > lambd, x - bias, 0))


@computed_wide
def elu(x: Value, *, alpha: float = 1) -> Value:
    return where(x < 0, alpha * apply(pointwise.Expm1(), x), x)


@computed_wide
def selu(x: Value, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Value:
    return gamma * elu(x, alpha=alpha)


@computed_wide
def celu(x: Value, *, alpha: float = 1) -> Value:
    return where(x < 0, alpha * apply(pointwise.Expm1(), x / alpha), x)


@computed_wide
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return (alpha * x + beta).at_least(0).at_most(1)


@computed_wide
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6)


@computed_wide
def softsign(x: Value) -> Value:
    return x / (1 + abs(x))


@computed_wide
def softplus(x: Value) -> Value:
    return x.at_least(0) + apply(pointwise.Log1p(), (-abs(x)).exp())


@computed_wide
def mish(x: Value) -> Value:
    """x * tanh(log(1 + e)), which is a rational function of e = exp(x)."""
    power = x.at_most(_MISH_IS_LINEAR).exp()
    numerator = power * (power + 2)
    return x * (numerator / (numerator + 2))


@computed_wide
def swish(x: Value, *, alpha: float = 1) -> Value:
    return x * apply(pointwise.Sigmoid(), x if alpha == 1 else alpha * x)


@computed_wide
def gelu(x: Value, *, approximate: str = "none") -> Value:
    if approximate == "tanh":
        curve = apply(pointwise.Tanh(), math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    elif approximate == "none":
        curve = apply(pointwise.Erf(), x * math.sqrt(0.5))
    else:
        raise FusileError(f"its approximation is 'none' or 'tanh', not {approximate!r}")
    return x * (0.5 * curve + 0.5)


def softmax(x: Value, *, axis: int = -1) -> Value:
    return apply(Softmax(axis), x)


@computed_wide
def log_softmax(x: Value, *, axis: int = -1) -> Value:
    """The largest term, 1, stays out of the sum, where it would swallow the small ones."""
    shifted = x - x.max(axis)
    largest = shifted.equals(0)
    rest = where(largest, 0, shifted.exp()).sum(axis) + (largest.astype(x.dtype).sum(axis) - 1)
    return shifted - apply(pointwise.Log1p(), rest)


def hardmax(x: Value, *, axis: int = -1) -> Value:
    return positions(x, axis).equals(first_hit(x, x.max(axis), axis)).astype(x.dtype)
