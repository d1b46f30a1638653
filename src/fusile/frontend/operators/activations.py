"""Activation functions."""

import math

from fusile.frontend.registry import imports
from fusile.frontend.value import Value, apply, where
from fusile.ir.dims import product
from fusile.ir.dtypes import working_type
from fusile.ops import pointwise
from fusile.ops.reduce import Softmax


@imports("Clip")
def clip(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    if min is not None:
        x = x.at_least(min.astype(x.dtype).reshape())
    return x if max is None else x.at_most(max.astype(x.dtype).reshape())


@imports("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return where(x < 0, x * alpha, x)


@imports("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    wide = x.astype(working_type(x.dtype))
    if approximate == "tanh":
        curve = apply(pointwise.Tanh(), math.sqrt(2 / math.pi) * (wide + 0.044715 * wide * wide * wide))
    else:
        curve = apply(pointwise.Erf(), wide * math.sqrt(0.5))
    return (wide * (0.5 * curve + 0.5)).astype(x.dtype)


@imports("Softmax", since=13)
def softmax(x: Value, *, axis: int = -1) -> Value:
    return apply(Softmax(axis), x)


@imports("Softmax")
def softmax_flattened(x: Value, *, axis: int = 1) -> Value:
    """Before opset 13, all axes from `axis` onward form one row."""
    axis = x.axis(axis)
    return softmax(x.reshape(*x.dims[:axis], product(x.dims[axis:]))).reshape(*x.dims)
