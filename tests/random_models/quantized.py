"""The family of quantized layers, in each of their spellings."""

import math

import numpy as np

from tests.random_models.arithmetic import binary
from tests.random_models.drift import F32, I8, I32, U8, largest
from tests.random_models.graph import code
from tests.random_models.layers import grouping, pool, resize, window
from tests.random_models.movement import concat, image, pad, view


def quantizer(g, x, dtype=None):
    """A scale, mostly a power of two so that what follows stays exact, and a zero point."""
    dtype, reach = dtype or g.pick(U8, U8, I8), max(largest(x.runs[0][0]), 0.1) / g.pick(60, 120, 200)
    zero = g.pick(0, 128, g.between(0, 255)) if dtype == U8 else g.pick(0, 0, -128, g.between(-128, 127))
    return g.const(2.0 ** round(math.log2(reach)), x.dtype), g.const(zero, dtype)


def requantize(g, x):
    scale, zero = quantizer(g, x)
    return g.op("DequantizeLinear", g.op("QuantizeLinear", x, scale, zero), scale, zero)


def quantized_weights(g, shape, axis, depth, to):
    dtype, each = g.pick(I8, I8, U8), g.chance(0.5)
    size = [shape[axis]] if each else []
    w = g.values(shape, dtype) if g.chance(0.6) else (g.np.integers(-20, 21, shape) + 128 * (dtype == U8)).astype(dtype)
    zero = g.values(size, dtype) if g.chance(0.25) else np.full(size, 128 * (dtype == U8), dtype)
    scale = 2.0 ** (g.np.integers(-7, -5, size) - round(math.log2(depth) / 2))
    return g.const(w), g.const(scale, to), g.const(zero)


def quantized(g):
    form = g.pick(
        "conv", "conv", "conv", "matmul", "matmul", "pair", "weights", "blocks", "dynamic", "operator", "both"
    )
    x = image(g) if form == "conv" else g.take(range(2, 5), fixed=-1)
    if x.dtype != F32:
        x = g.op("Cast", x, to=code(F32))
    k, n = g.dims(x)[-1], g.size(70)
    if form == "pair":
        requantize(g, x)
        y = (g.pick(pool, binary, view, concat, pad, resize)(g) and g.pool[-1]) or g.pool[-1]
    elif form == "conv":
        channels, attributes = g.dims(x)[1], window(g, x)
        group, filters = grouping(g, channels)
        shape = [filters, channels // group, *attributes["kernel_shape"]]
        w = quantized_weights(g, shape, 0, math.prod(shape[1:]), F32)
        if g.chance(0.3):
            scale, zero = quantizer(g, x, U8)
            q = g.op("QuantizeLinear", x, scale, zero)
            if g.chance(0.5):
                return g.op("ConvInteger", q, w[0], zero, group=group, **attributes)
            bias, out = g.const(g.np.integers(-999, 999, filters), I32), quantizer(g, x, U8)
            return g.op(
                "DequantizeLinear", g.op("QLinearConv", q, scale, zero, *w, *out, bias, group=group, **attributes), *out
            )
        x = x if x.dequantized else requantize(g, x)
        bias = [g.const(g.np.integers(-8, 8, filters) / 8, F32)] * g.between(0, 1)
        y = g.op("Conv", x, g.op("DequantizeLinear", *w, axis=0, keep=False), *bias, group=group, **attributes)
    elif form == "blocks":
        block = g.pick(16, 32, 5)
        scales = g.const(g.np.uniform(0.001, 0.004, [-(-k // block), n]), F32)
        zero = [g.const(g.values(scales.runs[0][0].shape, I8))] * g.between(0, 1)
        y = g.op(
            "MatMul",
            x,
            g.op(
                "DequantizeLinear", g.const(g.values([k, n], I8)), scales, *zero, axis=0, block_size=block, keep=False
            ),
        )
    elif form == "both":
        x = requantize(g, x)
        y = g.op("MatMul", x, requantize(g, g.input([*g.dims(x)[:-2], k, g.dim()], F32)))
    elif form in ("dynamic", "operator"):
        w, w_scale, w_zero = quantized_weights(g, [k, n], 1, k, F32)
        scale, zero = quantizer(g, x, U8)
        if form == "dynamic" and not g.grid:
            q, scale, zero = g.op("DynamicQuantizeLinear", x, outputs=3, keep=False)
        else:
            q = g.op("QuantizeLinear", x, scale, zero)
        if form == "operator":
            out = quantizer(g, x, U8)
            return g.op("DequantizeLinear", g.op("QLinearMatMul", q, scale, zero, w, w_scale, w_zero, *out), *out)
        sums = g.op("Cast", g.op("MatMulInteger", q, w, zero, w_zero), to=code(F32))
        y = g.op("Mul", sums, g.op("Mul", scale, w_scale, keep=False))
    else:
        w = g.op("DequantizeLinear", *quantized_weights(g, [k, n], 1, k, F32), axis=1, keep=False)
        y = g.op("MatMul", x if form == "weights" or x.dequantized else requantize(g, x), w)
    if g.chance(0.5):
        y = g.op("Relu", y) if g.chance(0.5) else binary(g, y)
    if g.chance(0.7) and y.dtype == F32:
        requantize(g, y)
    return None
