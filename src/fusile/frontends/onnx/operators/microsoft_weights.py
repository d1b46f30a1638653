"""ONNX Runtime's operators on weights of a few bits, with a scale for each block."""

import numpy as np

from fusile.builder.bit_fields import unpack_fields, unpack_weights
from fusile.builder.linear import matmul
from fusile.builder.quantization import dequantize
from fusile.builder.value import Value, apply, constant, where
from fusile.errors import FusileError
from fusile.frontends.onnx.graph import MICROSOFT
from fusile.frontends.onnx.registry import Constant, imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dtypes import (
    FLOAT32,
    INT32,
    INT64,
    UINT8,
    is_float,
)
from fusile.ir.guards import Guard
from fusile.ops.conversions import bit_width
from fusile.ops.indexing import check_index_type
from fusile.ops.quantize import DequantizeLinear, RoundInBlocks

_INT8_LEVEL = 4

# The numbers that bitsandbytes' codes stand for: a float of four bits, and quantiles of the normal distribution.
_FP4 = np.outer([1, -1], [0, 1 / 16, 8, 12, 4, 6, 2, 3]).ravel() / 12
_NF4 = np.array(
    [
        *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
    ]
)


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
    """`accuracy_level` is a least accuracy for `a`. Only that of int8 gains anything."""
    if weight_prepacked:
        raise FusileError("weights that are prepacked for CUDA are not supported")
    if bits not in (2, 4, 8) or min(K, N, block_size) < 1:
        raise FusileError(f"it cannot have {K} x {N} weights of {bits} bits in blocks of {block_size}")
    blocks = -(-K // block_size)
    site.assume(Guard(scales.shape.elements, "==", N * blocks, "it has {} scales for {} blocks"))
    if zeros is None:
        zeros = np.full((N, blocks), 1 << bits - 1, UINT8)
    elif zeros.dtype == UINT8:
        zeros = unpack_weights(zeros, bits, N, blocks)
    levels, scales, zero = (
        constant(unpack_weights(b, bits, N, K)),
        scales.reshape(N, blocks),
        constant(zeros).reshape(N, blocks),
    )
    if g_idx is None:
        weights = dequantize(site, levels, scales, zero, axis=1, block=block_size)
    else:
        weights = apply(DequantizeLinear(), levels, scales.gather(g_idx, 1), zero.gather(g_idx, 1))
    if accuracy_level == _INT8_LEVEL and a.dtype == FLOAT32 and g_idx is None and not is_float(zeros.dtype):
        a = apply(RoundInBlocks(block_size), a)
    y = matmul(a, weights.transpose(1, 0))
    return y if bias is None else y + bias


@imports("MatMulBnb4", domain=MICROSOFT)
def matmul_of_codes(
    a: Value,
    b: Constant,
    absmax: Constant,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Value:
    """The blocks run on from row to row, and the high half of a byte comes first."""
    if quant_type not in (0, 1) or min(K, N, block_size) < 1:
        raise FusileError(f"it cannot have {K} x {N} weights of type {quant_type} in blocks of {block_size}")
    if absmax.size < (blocks := -(-N * K // block_size)):
        raise FusileError(f"it has {absmax.size} scales for {blocks} blocks")
    [codes] = unpack_weights(b << 4 | b >> 4, 4, 1, N * K)
    flat = (_FP4, _NF4)[quant_type].astype(FLOAT32)[codes] * absmax.repeat(min(block_size, N * K))[: N * K]
    weights = flat.reshape(N, K)
    return matmul(a, constant(weights.T if transB else weights, a.dtype))


@imports("GatherBlockQuantized", domain=MICROSOFT)
def gather_quantized(
    site: Site,
    data: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Only what is picked gets unpacked and scaled. An index outside the axis gives zeros."""
    along, blocked, packed = data.axis(gather_axis), data.axis(quantize_axis), data.dtype == UINT8 and bits != 8
    if scales.rank != data.rank or block_size < (not is_float(data.dtype)):
        raise FusileError(f"scales of {scales.shape} do not fit {data.shape} in blocks of {block_size}")
    if packed and (bits not in (2, 4) or along == data.rank - 1):
        raise FusileError(f"it cannot gather fields of {bits} bits on axis {along}")
    check_index_type(indices.shape)
    size, wanted = data.dims[along], indices.astype(INT64).reshape(indices.shape.elements)
    places = where(wanted < 0, wanted + size, wanted)
    inside = (places >= 0) & (places < size)
    places = where(inside, places, 0)

    def levels(x: Value, at: Value) -> Value:
        picked = _gathered_numbers(x, at, along)
        return unpack_fields(picked, bits) if packed else picked

    blocks = places if along != blocked else places / (block_size or size)
    picked, factors = levels(data, places), scales if scales.dims[along] == 1 else scales.gather(blocks, along)
    if zeros is not None:
        centres = levels(zeros, blocks).slice(-1, 0, factors.dims[-1])
    else:
        centres = picked.like(1 << bits - 1 if data.dtype == UINT8 else 0)
    dims = [factors.dims[axis] if axis == blocked != along else dim for axis, dim in enumerate(picked.dims)]
    factors, centres = factors.broadcast(*dims), centres.broadcast(*dims)
    if along == blocked or not block_size:
        y = apply(DequantizeLinear(), picked, factors, centres)
    else:
        y = dequantize(site, picked, factors, centres, blocked, block_size)
    y = where(inside.unsqueeze(*range(1, data.rank - along)), y, 0)
    return y.reshape(*y.dims[:along], *indices.dims, *y.dims[along + 1 :])


def _gathered_numbers(x: Value, indices: Value, axis: int) -> Value:
    """In a type that kernels read. A narrow float stays a byte in memory, and is looked up once it is picked."""
    if x.data is None or x.dtype == UINT8:
        return x.gather(indices, axis)
    if not is_float(x.dtype):
        return constant(x.data, np.dtype(np.int8)).gather(indices, axis)
    numbers = np.arange(1 << bit_width(x.dtype), dtype=UINT8).view(x.dtype)
    return constant(numbers, FLOAT32).gather(constant(x.data.view(UINT8)).gather(indices, axis).astype(INT32))
