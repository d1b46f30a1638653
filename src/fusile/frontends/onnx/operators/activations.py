"""Activation functions."""

from collections.abc import Callable

from fusile.builder import activations
from fusile.builder.precision import computed_wide
from fusile.builder.value import Value
from fusile.frontends.onnx.registry import imports
from fusile.ir.dims import product

imports("Celu")(activations.celu)
imports("Elu")(activations.elu)
imports("Gelu")(activations.gelu)
imports("HardSigmoid")(activations.hard_sigmoid)
imports("HardSwish")(activations.hard_swish)
imports("LeakyRelu")(activations.leaky_relu)
imports("Mish")(activations.mish)
imports("PRelu", since=7)(activations.parametric_relu)
imports("Selu")(activations.selu)
imports("Shrink")(activations.shrink)
imports("Softplus")(activations.softplus)
imports("Softsign")(activations.softsign)
imports("Swish")(activations.swish)
imports("ThresholdedRelu")(activations.thresholded_relu)


@imports("Clip")
def clip(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    if min is not None:
        x = x.at_least(min.astype(x.dtype).reshape())
    return x if max is None else x.at_most(max.astype(x.dtype).reshape())


@imports("SwiGLU")
@computed_wide
def swiglu(gate: Value, value: Value, *, alpha: float = 1) -> Value:
    return activations.swish(gate, alpha=alpha) * value.astype(gate.dtype)


@imports("GeGLU")
@computed_wide
def geglu(gate: Value, value: Value, *, approximate: str = "none") -> Value:
    return activations.gelu(gate, approximate=approximate) * value.astype(gate.dtype)


def _import_on_rows(kind: str, on_rows: Callable[..., Value]) -> None:
    imports(kind, since=13)(on_rows)

    @imports(kind)
    def flattened(x: Value, *, axis: int = 1) -> Value:
        """Before opset 13, all axes from `axis` onward form one row."""
        axis = x.axis(axis)
        return on_rows(x.reshape(*x.dims[:axis], product(x.dims[axis:]))).reshape(*x.dims)


_import_on_rows("Softmax", activations.softmax)
_import_on_rows("LogSoftmax", activations.log_softmax)
_import_on_rows("Hardmax", activations.hardmax)
