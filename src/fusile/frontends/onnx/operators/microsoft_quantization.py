"""The operators that ONNX Runtime's quantizers write, as quantize operators around the plain ones."""

from typing import Any

from fusile.builder.quantization import dequantize, matmul_integer, quantize_by_range
from fusile.builder.value import Value, apply, concat, where
from fusile.errors import FusileError
from fusile.frontends.onnx.graph import MICROSOFT
from fusile.frontends.onnx.registry import import_as, imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dtypes import FLOAT32
from fusile.ops.quantize import DequantizeLinear, QuantizeLinear


def _scalars(*parameters: Value | None) -> list[Value]:
    return [each.reshape() for each in parameters if each is not None]


def _real(x: Value, scale: Value, zero: Value | None) -> Value:
    return apply(DequantizeLinear(), x, *_scalars(scale, zero))


def _like(levels: Value, y: Value, scale: Value, zero: Value | None) -> Value:
    """`y`, quantized to the type of `levels`."""
    return apply(QuantizeLinear(levels.dtype), y, *_scalars(scale, zero))


@imports("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def quantized_binary(
    site: Site,
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None,
) -> Value:
    left, right = _real(a, a_scale, a_zero), _real(b, b_scale, b_zero)
    y = left + right if site.node.kind == "QLinearAdd" else left * right
    return _like(a, y, y_scale, y_zero)


def _import_unary(kind: str, **defaults: Any) -> None:
    @imports(f"QLinear{kind}", domain=MICROSOFT)
    def unary(
        site: Site,
        x: Value,
        x_scale: Value,
        x_zero: Value | None,
        y_scale: Value,
        y_zero: Value | None,
        *,
        channels_last: int = 0,
        opset: int = 13,
        **attributes: Any,
    ) -> Value:
        real = _real(x, x_scale, x_zero)
        y = import_as(site, kind, opset, real.move_axis(-1, 1) if channels_last else real, **defaults | attributes)
        return _like(x, y.move_axis(1, -1) if channels_last else y, y_scale, y_zero)


for _kind in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "ReduceMean", "Sigmoid"):
    _import_unary(_kind)
_import_unary("Softmax", axis=-1)


@imports("QLinearConcat", domain=MICROSOFT)
def quantized_concat(y_scale: Value, y_zero: Value, *inputs: Value, axis: int) -> Value:
    if not inputs or len(inputs) % 3:
        raise FusileError("each of its parts needs a tensor, a scale and a zero point")
    parts = (_real(*inputs[at : at + 3]) for at in range(0, len(inputs), 3))
    return concat((_like(y_zero, part, y_scale, y_zero) for part in parts), axis)


@imports("QLinearWhere", domain=MICROSOFT)
def quantized_where(
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    return _like(a, where(condition, _real(a, a_scale, a_zero), _real(b, b_scale, b_zero)), y_scale, y_zero)


@imports("QLinearConv", domain=MICROSOFT)
def quantized_convolution_in_any_layout(
    site: Site, x: Value, *others: Value, channels_last: int = 0, **geometry: Any
) -> Value:
    if not channels_last:
        return import_as(site, "QLinearConv", 10, x, *others, **geometry)
    return import_as(site, "QLinearConv", 10, x.move_axis(-1, 1), *others, **geometry).move_axis(1, -1)


@imports("QGemm", domain=MICROSOFT)
def quantized_gemm(
    site: Site,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value | None = None,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    weights = dequantize(site, b, b_scale, b_zero, axis=0 if transB else 1)
    bias = None if c is None else c.astype(FLOAT32) * (a_scale.reshape() * b_scale)
    real = _real(a, a_scale, a_zero)
    y = import_as(site, "Gemm", 13, real, weights, bias, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return y if y_scale is None else _like(a, y, y_scale, y_zero)


@imports("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    y = matmul_integer(a, b, a_zero, b_zero).astype(FLOAT32) * (a_scale.astype(FLOAT32) * b_scale.astype(FLOAT32))
    return (y if bias is None else y + bias.astype(FLOAT32)).astype(b_scale.dtype)


@imports("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    levels, scale, zero = quantize_by_range(a)
    return matmul_integer_to_float(levels, b, scale, b_scale, zero, b_zero, bias)


@imports("MatMulInteger16", domain=MICROSOFT)
def matmul_of_shorts(a: Value, b: Value) -> Value:
    return matmul_integer(a, b)
