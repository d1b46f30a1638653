"""Quantized tensors, and products of them."""

from collections.abc import Callable
from functools import partial

from fusile.builder.casts import POWER_OF_TWO, is_float8
from fusile.builder.context import Context
from fusile.builder.linear import matmul
from fusile.builder.value import Value, apply, where
from fusile.errors import FusileError
from fusile.ir.dims import ceil_divide
from fusile.ir.dtypes import FLOAT32, FLOAT64, INT32, DType, is_float
from fusile.ir.guards import Guard
from fusile.ir.shape import broadcast_guards
from fusile.ops.quantize import DequantizeLinear, QuantizeLinear


def along(parameter: Value, axis: int, rank: int) -> Value:
    """A scale or zero point, ready to broadcast. A vector runs along `axis` of a tensor of this rank."""
    if parameter.shape.elements == 1:
        return parameter.reshape()
    return parameter.reshape(*parameter.dims, *[1] * (rank - 1 - axis)) if parameter.rank == 1 else parameter


def _with_parameters(
    context: Context, function: Callable[..., Value], x: Value, scale: Value, zero: Value | None, axis: int, block: int
) -> Value:
    """`function(x, scale, zero)`, with one scale and zero point for the tensor, each index on `axis` or each block."""
    parameters = [scale] if zero is None else [scale, zero]
    if scale.shape.elements == 1:
        return function(x, *(each.reshape() for each in parameters))
    axis = x.axis(axis)
    if block < 0 or any(each.rank != (x.rank if block else 1) for each in parameters):
        raise FusileError(f"a scale of {scale.shape} does not fit {x.shape} with a block size of {block}")
    if not block:
        parameters = [along(each, axis, x.rank) for each in parameters]
        for guard in broadcast_guards(x.dims, *(each.dims for each in parameters)):
            context.assume(guard)
        return function(x, *parameters)

    before, size, after = x.dims[:axis], x.dims[axis], x.dims[axis + 1 :]
    blocks = scale.dims[axis]
    context.assume(Guard(ceil_divide(size, block), "==", blocks, "it has {} blocks, but {} scales for them"))
    parameters = [each.unsqueeze(axis + 1) for each in parameters]
    if size == blocks * block:
        return function(x.reshape(*before, blocks, block, *after), *parameters).reshape(*x.dims)
    repeated = (each.broadcast(*before, blocks, block, *after) for each in parameters)
    return function(x, *(each.reshape(*before, blocks * block, *after).slice(axis, 0, size) for each in repeated))


def quantize(
    context: Context,
    x: Value,
    scale: Value,
    zero: Value | None,
    dtype: DType,
    axis: int = 1,
    block: int = 0,
    saturate: bool = True,
) -> Value:
    if scale.dtype == POWER_OF_TWO or not is_float(scale.dtype):
        scale = scale.astype(FLOAT32 if is_float(x.dtype) else FLOAT64)

    def levels(x: Value, scale: Value, *zero: Value) -> Value:
        if saturate or not is_float8(dtype):
            return apply(QuantizeLinear(dtype), x, scale, *zero)
        steps = (x.astype(scale.dtype) / scale).astype(FLOAT32)
        return sum((each.astype(FLOAT32) for each in zero), steps).astype(dtype)

    return _with_parameters(context, levels, x, scale, zero, axis, block)


def dequantize(context: Context, x: Value, scale: Value, zero: Value | None, axis: int = 1, block: int = 0) -> Value:
    """The result has the scale's type."""
    return _with_parameters(context, partial(apply, DequantizeLinear()), x, scale, zero, axis, block)


def quantize_by_range(x: Value) -> list[Value]:
    """Levels of uint8 that span the tensor's range, their scale and their zero point."""
    lowest, highest = x.min(*range(x.rank)).reshape().at_most(0), x.max(*range(x.rank)).reshape().at_least(0)
    scale = where(highest.equals(lowest), 1, (highest - lowest) / 255)
    zero = apply(QuantizeLinear(), -lowest, scale)
    return [apply(QuantizeLinear(), x, scale, zero), scale, zero]


def centred(x: Value, zero: Value | None, axis: int) -> Value:
    """`x` less its zero point, in the type in which products are summed."""
    x = x.astype(FLOAT32 if is_float(x.dtype) else INT32)
    return x if zero is None else x - along(zero, axis, x.rank).astype(x.dtype)


def requantized(sums: Value, a_scale: Value, b_scale: Value, y_scale: Value, y_zero: Value) -> Value:
    factor = a_scale.astype(FLOAT32) * b_scale.astype(FLOAT32) / y_scale.astype(FLOAT32)
    return apply(QuantizeLinear(), sums.astype(FLOAT32) * factor, factor.like(1), y_zero)


def matmul_integer(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    a, b = centred(a, a_zero, a.rank - 2), centred(b, b_zero, b.rank - 1)
    return matmul(a, b) if a.dtype == b.dtype else matmul(a.astype(FLOAT32), b.astype(FLOAT32))
