"""Quantized tensors, and products of them."""

from collections.abc import Callable
from typing import Any

from fusile.builder.value import Value, apply, where
from fusile.errors import FusileError
from fusile.frontends.onnx.operators.casts import POWER_OF_TWO, is_float8
from fusile.frontends.onnx.operators.linear import matmul
from fusile.frontends.onnx.operators.windows import convolution
from fusile.frontends.onnx.reader import element_type
from fusile.frontends.onnx.registry import Ints, imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dims import ceil_divide
from fusile.ir.dtypes import FLOAT32, FLOAT64, INT32, UINT8, is_float
from fusile.ir.guards import Guard
from fusile.ir.shape import broadcast_guards
from fusile.ops.block_formats import DequantizePacked
from fusile.ops.quantize import DequantizeLinear, QuantizeLinear


def _along(parameter: Value, axis: int, rank: int) -> Value:
    """A scale or zero point, ready to broadcast. A vector runs along `axis` of a tensor of this rank."""
    if parameter.shape.elements == 1:
        return parameter.reshape()
    return parameter.reshape(*parameter.dims, *[1] * (rank - 1 - axis)) if parameter.rank == 1 else parameter


def _with_parameters(
    site: Site, function: Callable[..., Value], x: Value, scale: Value, zero: Value | None, axis: int, block: int
) -> Value:
    """`function(x, scale, zero)`, with one scale and zero point for the tensor, each index on `axis` or each block."""
    parameters = [scale] if zero is None else [scale, zero]
    if scale.shape.elements == 1:
        return function(x, *(each.reshape() for each in parameters))
    axis = x.axis(axis)
    if block < 0 or any(each.rank != (x.rank if block else 1) for each in parameters):
        raise FusileError(f"a scale of {scale.shape} does not fit {x.shape} with a block size of {block}")
    if not block:
        parameters = [_along(each, axis, x.rank) for each in parameters]
        for guard in broadcast_guards(x.dims, *(each.dims for each in parameters)):
            site.assume(guard)
        return function(x, *parameters)

    before, size, after = x.dims[:axis], x.dims[axis], x.dims[axis + 1 :]
    blocks = scale.dims[axis]
    site.assume(Guard(ceil_divide(size, block), "==", blocks, "it has {} blocks, but {} scales for them"))
    parameters = [each.unsqueeze(axis + 1) for each in parameters]
    if size == blocks * block:
        return function(x.reshape(*before, blocks, block, *after), *parameters).reshape(*x.dims)
    repeated = (each.broadcast(*before, blocks, block, *after) for each in parameters)
    return function(x, *(each.reshape(*before, blocks * block, *after).slice(axis, 0, size) for each in repeated))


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
    if scale.dtype == POWER_OF_TWO or not is_float(scale.dtype):
        scale = scale.astype(FLOAT32 if is_float(x.dtype) else FLOAT64)

    def quantize(x: Value, scale: Value, *zero: Value) -> Value:
        if saturate or not is_float8(dtype):
            return apply(QuantizeLinear(dtype), x, scale, *zero)
        steps = (x.astype(scale.dtype) / scale).astype(FLOAT32)
        return sum((each.astype(FLOAT32) for each in zero), steps).astype(dtype)

    return _with_parameters(site, quantize, x, scale, zero, axis, block_size)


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
    y = _with_parameters(site, lambda *operands: apply(DequantizeLinear(), *operands), x, scale, zero, axis, block_size)
    return y.astype(dtype)


@imports("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Value) -> list[Value]:
    lowest, highest = x.min(*range(x.rank)).reshape().at_most(0), x.max(*range(x.rank)).reshape().at_least(0)
    scale = where(highest.equals(lowest), 1, (highest - lowest) / 255)
    zero = apply(QuantizeLinear(), -lowest, scale)
    return [apply(QuantizeLinear(), x, scale, zero), scale, zero]


@imports("DequantizePacked")
def dequantize_packed(x: Value, *, format: str, shape: Ints, output_dtype: int = 1) -> Value:
    return apply(DequantizePacked(format, shape), x).astype(element_type(output_dtype))


def _centred(x: Value, zero: Value | None, axis: int) -> Value:
    """`x` less its zero point, in the type in which products are summed."""
    x = x.astype(FLOAT32 if is_float(x.dtype) else INT32)
    return x if zero is None else x - _along(zero, axis, x.rank).astype(x.dtype)


def _requantized(sums: Value, a_scale: Value, b_scale: Value, y_scale: Value, y_zero: Value) -> Value:
    factor = a_scale.astype(FLOAT32) * b_scale.astype(FLOAT32) / y_scale.astype(FLOAT32)
    return apply(QuantizeLinear(), sums.astype(FLOAT32) * factor, factor.like(1), y_zero)


@imports("MatMulInteger")
def matmul_integer(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    a, b = _centred(a, a_zero, a.rank - 2), _centred(b, b_zero, b.rank - 1)
    return matmul(a, b) if a.dtype == b.dtype else matmul(a.astype(FLOAT32), b.astype(FLOAT32))


@imports("QLinearMatMul")
def quantized_matmul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, y_scale: Value, y_zero: Value
) -> Value:
    a_scale, y_scale, y_zero = (_along(by_row, 0, 2) for by_row in (a_scale, y_scale, y_zero))
    return _requantized(matmul_integer(a, b, a_zero, b_zero), a_scale, _along(b_scale, 1, 2), y_scale, y_zero)


@imports("ConvInteger")
def integer_convolution(
    x: Value, weights: Value, x_zero: Value | None = None, weights_zero: Value | None = None, **geometry: Any
) -> Value:
    return convolution(_centred(x, x_zero, 1), _centred(weights, weights_zero, 0), **geometry)


@imports("QLinearConv")
def quantized_convolution(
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
    sums = convolution(_centred(x, x_zero, 1), _centred(weights, weights_zero, 0), bias, **geometry)
    return _requantized(sums, x_scale.reshape(), _along(weights_scale, 1, x.rank), y_scale.reshape(), y_zero.reshape())
