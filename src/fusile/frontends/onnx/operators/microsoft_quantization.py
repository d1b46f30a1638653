"""The operators that ONNX Runtime's quantizers write, as quantize operators around the plain ones."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fusile.builder.value import Value, apply, concat, constant, where
from fusile.errors import FusileError
from fusile.frontends.onnx.operators.activations import leaky_relu, softmax
from fusile.frontends.onnx.operators.linear import gemm, matmul
from fusile.frontends.onnx.operators.microsoft_layers import MICROSOFT
from fusile.frontends.onnx.operators.pooling import average_pool, global_average_pool
from fusile.frontends.onnx.operators.quantization import (
    dequantize_linear,
    dynamic_quantize_linear,
    matmul_integer,
    quantize_linear,
    quantized_convolution,
)
from fusile.frontends.onnx.registry import Constant, Ints, imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dims import product
from fusile.ir.dtypes import FLOAT32, UINT8, Array
from fusile.ir.guards import Guard
from fusile.ops.pointwise import Sigmoid
from fusile.ops.quantize import DequantizeLinear, QuantizeLinear

imports("QuantizeLinear", domain=MICROSOFT)(quantize_linear)
imports("DequantizeLinear", domain=MICROSOFT)(dequantize_linear)


def _scalars(*parameters: Value | None) -> list[Value]:
    return [each.reshape() for each in parameters if each is not None]


def _real(x: Value, scale: Value, zero: Value | None) -> Value:
    return apply(DequantizeLinear(), x, *_scalars(scale, zero))


def _like(levels: Value, y: Value, scale: Value, zero: Value | None) -> Value:
    """`y`, quantized to the type of `levels`."""
    return apply(QuantizeLinear(levels.dtype), y, *_scalars(scale, zero))


def _given(name: str, value: Value | None) -> Value:
    """For an input that is required, but follows an optional one."""
    if value is None:
        raise FusileError(f"its input {name!r} is missing")
    return value


@imports("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def quantized_binary(
    site: Site,
    a: Value,
    a_scale: Value,
    a_zero: Value | None = None,
    b: Value | None = None,
    b_scale: Value | None = None,
    b_zero: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
) -> Value:
    left, right = _real(a, a_scale, a_zero), _real(_given("b", b), _given("b_scale", b_scale), b_zero)
    y = left + right if site.node.kind == "QLinearAdd" else left * right
    return _like(a, y, _given("y_scale", y_scale), y_zero)


def _import_unary(kind: str, function: Callable[..., Value]) -> None:
    """`function` takes the site, a tensor and the node's attributes, but for `channels_last`."""

    @imports(kind, domain=MICROSOFT)
    def unary(
        site: Site,
        x: Value,
        x_scale: Value,
        x_zero: Value | None = None,
        y_scale: Value | None = None,
        y_zero: Value | None = None,
        *,
        channels_last: int = 0,
        **attributes: Any,
    ) -> Value:
        real = _real(x, x_scale, x_zero)
        y = function(site, real.move_axis(-1, 1) if channels_last else real, **attributes)
        return _like(x, y.move_axis(1, -1) if channels_last else y, _given("y_scale", y_scale), y_zero)


def _softmax(site: Site, x: Value, *, opset: int, axis: int = -1) -> Value:
    if opset >= 13:
        return softmax(x, axis=axis)
    return softmax(x.reshape(*x.dims[: x.axis(axis)], product(x.dims[axis:]))).reshape(*x.dims)


def _mean(site: Site, x: Value, *, axes: Ints = (), keepdims: int = 1) -> Value:
    axes = axes or tuple(range(x.rank))
    return x.mean(*axes) if keepdims else x.mean(*axes).squeeze(*axes)


_import_unary("QLinearSigmoid", lambda _, x: apply(Sigmoid(), x))
_import_unary("QLinearLeakyRelu", lambda _, x, **attributes: leaky_relu(x, **attributes))
_import_unary("QLinearSoftmax", _softmax)
_import_unary("QLinearReduceMean", _mean)
_import_unary("QLinearAveragePool", average_pool)
_import_unary("QLinearGlobalAveragePool", lambda _, x: global_average_pool(x))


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
def quantized_convolution_in_any_layout(x: Value, *others: Value, channels_last: int = 0, **geometry: Any) -> Value:
    if not channels_last:
        return quantized_convolution(x, *others, **geometry)
    return quantized_convolution(x.move_axis(-1, 1), *others, **geometry).move_axis(1, -1)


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
    weights = dequantize_linear(site, b, b_scale, b_zero, axis=0 if transB else 1)
    bias = None if c is None else c.astype(FLOAT32) * (a_scale.reshape() * b_scale)
    y = gemm(site, _real(a, a_scale, a_zero), weights, bias, alpha=alpha, beta=alpha, transA=transA, transB=transB)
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
    levels, scale, zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(levels, b, scale, b_scale, zero, b_zero, bias)


def _unpacked(packed: Array, bits: int, rows: int, count: int) -> Array:
    """The first `count` fields of each row, which fill each byte from its low end."""
    if packed.dtype != UINT8 or packed.size % rows or packed.size // rows * 8 < count * bits:
        raise FusileError(
            f"{packed.dtype}{list(packed.shape)} does not hold {rows} rows of {count} fields of {bits} bits"
        )
    fields = [packed.reshape(rows, -1) >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-1).reshape(rows, -1)[:, :count]


@imports("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    site: Site,
    a: Value,
    b: Constant,
    scales: Value,
    zeros: Constant | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """`accuracy_level` is a least accuracy for `a`, which keeps its own."""
    if weight_prepacked:
        raise FusileError("weights that are prepacked for CUDA are not supported")
    if bits not in (2, 4, 8) or min(K, N, block_size) < 1:
        raise FusileError(f"it cannot have {K} x {N} weights of {bits} bits in blocks of {block_size}")
    blocks = -(-K // block_size)
    site.assume(Guard(scales.shape.elements, "==", N * blocks, "it has {} scales for {} blocks"))
    if zeros is None:
        zeros = np.full((N, blocks), 1 << bits - 1, UINT8)
    elif zeros.dtype == UINT8:
        zeros = _unpacked(zeros, bits, N, blocks)
    levels, scales, zero = (
        constant(_unpacked(b, bits, N, K)),
        scales.reshape(N, blocks),
        constant(zeros).reshape(N, blocks),
    )
    if g_idx is None:
        weights = dequantize_linear(site, levels, scales, zero, axis=1, block_size=block_size)
    else:
        weights = apply(DequantizeLinear(), levels, scales.gather(g_idx, 1), zero.gather(g_idx, 1))
    y = matmul(a, weights.transpose(1, 0))
    return y if bias is None else y + bias
