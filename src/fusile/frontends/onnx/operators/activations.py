"""Activation functions."""

import math
from collections.abc import Callable

from fusile.builder.precision import widened
from fusile.builder.value import Value, apply, where
from fusile.errors import FusileError
from fusile.frontends.onnx.operators.reductions import first_hit, positions
from fusile.frontends.onnx.registry import imports
from fusile.ir.dims import product
from fusile.ops import pointwise
from fusile.ops.reduce import Softmax

_MISH_IS_LINEAR = 20  # from here on, tanh(softplus(x)) rounds to 1 even in float64


@imports("Clip")
def clip(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    if min is not None:
        x = x.at_least(min.astype(x.dtype).reshape())
    return x if max is None else x.at_most(max.astype(x.dtype).reshape())


@imports("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return where(x < 0, x * alpha, x)


@imports("PRelu", since=7)
def parametric_relu(x: Value, slope: Value) -> Value:
    return where(x < 0, x * slope, x)


@imports("ThresholdedRelu")
@widened
def thresholded_relu(x: Value, *, alpha: float = 1) -> Value:
    return where(x > alpha, x, 0)


@imports("Shrink")
@widened
def shrink(x: Value, *, bias: float = 0, lambd: float = 0.5) -> Value:
    return where(x < -lambd, x + bias, where(x > lambd, x - bias, 0))


@imports("Elu")
@widened
def elu(x: Value, *, alpha: float = 1) -> Value:
    return where(x < 0, alpha * apply(pointwise.Expm1(), x), x)


@imports("Selu")
@widened
def selu(x: Value, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Value:
    return gamma * elu(x, alpha=alpha)


@imports("Celu")
@widened
def celu(x: Value, *, alpha: float = 1) -> Value:
    return where(x < 0, alpha * apply(pointwise.Expm1(), x / alpha), x)


@imports("HardSigmoid")
@widened
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return (alpha * x + beta).at_least(0).at_most(1)


@imports("HardSwish")
@widened
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6)


@imports("Softsign")
@widened
def softsign(x: Value) -> Value:
    return x / (1 + abs(x))


@imports("Softplus")
@widened
def softplus(x: Value) -> Value:
    return x.at_least(0) + apply(pointwise.Log1p(), (-abs(x)).exp())


@imports("Mish")
@widened
def mish(x: Value) -> Value:
    """x * tanh(log(1 + e)), which is a rational function of e = exp(x)."""
    power = x.at_most(_MISH_IS_LINEAR).exp()
    numerator = power * (power + 2)
    return x * (numerator / (numerator + 2))


@imports("Swish")
@widened
def swish(x: Value, *, alpha: float = 1) -> Value:
    return x * apply(pointwise.Sigmoid(), x if alpha == 1 else alpha * x)


@imports("Gelu")
@widened
def gelu(x: Value, *, approximate: str = "none") -> Value:
    if approximate == "tanh":
        curve = apply(pointwise.Tanh(), math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    elif approximate == "none":
        curve = apply(pointwise.Erf(), x * math.sqrt(0.5))
    else:
        raise FusileError(f"its approximation is 'none' or 'tanh', not {approximate!r}")
    return x * (0.5 * curve + 0.5)


@imports("SwiGLU")
@widened
def swiglu(gate: Value, value: Value, *, alpha: float = 1) -> Value:
    return swish(gate, alpha=alpha) * value.astype(gate.dtype)


@imports("GeGLU")
@widened
def geglu(gate: Value, value: Value, *, approximate: str = "none") -> Value:
    return gelu(gate, approximate=approximate) * value.astype(gate.dtype)


@imports("Softmax", since=13)
def softmax(x: Value, *, axis: int = -1) -> Value:
    return apply(Softmax(axis), x)


@imports("LogSoftmax", since=13)
@widened
def log_softmax(x: Value, *, axis: int = -1) -> Value:
    """The largest term, 1, stays out of the sum, where it would swallow the small ones."""
    shifted = x - x.max(axis)
    largest = shifted.equals(0)
    rest = where(largest, 0, shifted.exp()).sum(axis) + (largest.astype(x.dtype).sum(axis) - 1)
    return shifted - apply(pointwise.Log1p(), rest)


@imports("Hardmax", since=13)
def hardmax(x: Value, *, axis: int = -1) -> Value:
    return positions(x, axis).equals(first_hit(x, x.max(axis), axis)).astype(x.dtype)


def _import_flattened(kind: str, on_rows: Callable[[Value], Value]) -> None:
    @imports(kind)
    def flattened(x: Value, *, axis: int = 1) -> Value:
        """Before opset 13, all axes from `axis` onward form one row."""
        axis = x.axis(axis)
        return on_rows(x.reshape(*x.dims[:axis], product(x.dims[axis:]))).reshape(*x.dims)


_import_flattened("Softmax", softmax)
_import_flattened("LogSoftmax", log_softmax)
_import_flattened("Hardmax", hardmax)
