"""Quantized tensors, and products of them."""

from typing import Any

from fusile.builder.quantization import (
    along,
    centred,
    dequantize,
    matmul_integer,
    quantize,
    quantize_by_range,
    requantized,
)
from fusile.builder.value import Value, apply
from fusile.errors import FusileError
from fusile.frontends.onnx.graph import MICROSOFT
from fusile.frontends.onnx.reader import element_type
from fusile.frontends.onnx.registry import Ints, import_as, imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dtypes import FLOAT32, UINT8
from fusile.ops.block_formats import DequantizePacked

imports("DynamicQuantizeLinear")(quantize_by_range)
imports("MatMulInteger")(matmul_integer)


@imports("QuantizeLinear", domain=MICROSOFT)
@imports("QuantizeLinear")
def quantize_linear(
    site: Site,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = element_type(output_dtype) if output_dtype else UINT8 if zero is None else zero.dtype
    if zero is not None and zero.dtype != dtype:
        raise FusileError(f"its zero point is {zero.dtype}, but its output_dtype is {dtype}")
    if precision:
        scale = scale.astype(element_type(precision))
    return quantize(site, x, scale, zero, dtype, axis, block_size, bool(saturate))


@imports("DequantizeLinear", domain=MICROSOFT)
@imports("DequantizeLinear")
def dequantize_linear(
    site: Site,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    scale = scale if scale.dtype == dtype else scale.astype(FLOAT32)
    return dequantize(site, x, scale, zero, axis, block_size).astype(dtype)


@imports("DequantizePacked")
def dequantize_packed(x: Value, *, format: str, shape: Ints, output_dtype: int = 1) -> Value:
    return apply(DequantizePacked(format, shape), x).astype(element_type(output_dtype))


@imports("QLinearMatMul")
def quantized_matmul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, y_scale: Value, y_zero: Value
) -> Value:
    a_scale, y_scale, y_zero = (along(by_row, 0, 2) for by_row in (a_scale, y_scale, y_zero))
    return requantized(matmul_integer(a, b, a_zero, b_zero), a_scale, along(b_scale, 1, 2), y_scale, y_zero)


@imports("ConvInteger")
def integer_convolution(
    site: Site,
    x: Value,
    weights: Value,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    **geometry: Any,
) -> Value:
    return import_as(site, "Conv", 11, centred(x, x_zero, 1), centred(weights, weights_zero, 0), **geometry)


@imports("QLinearConv")
def quantized_convolution(
    site: Site,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weights: Value,
    weights_scale: Value,
    weights_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    **geometry: Any,
) -> Value:
    sums = import_as(site, "Conv", 11, centred(x, x_zero, 1), centred(weights, weights_zero, 0), bias, **geometry)
    return requantized(sums, x_scale.reshape(), along(weights_scale, 1, x.rank), y_scale.reshape(), y_zero.reshape())
