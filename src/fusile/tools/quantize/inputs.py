"""How a layer's input is stored in each mode."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import gcd, prod

import numpy as np
from numpy.typing import ArrayLike

from fusile.ir.builtins import Literal
from fusile.ir.dtypes import FLOAT32, UINT8, Array, DType
from fusile.ir.module import Instruction
from fusile.ops.pointwise import Div, Max, Min, Mul, Neg, Sub
from fusile.ops.quantize import DequantizeLinear, QuantizeLinear, RoundInBlocks
from fusile.ops.reduce import ReduceMax, ReduceMin
from fusile.tools.quantize.balancing import (
    best_factors,
    channel_shares,
    input_noise,
    likely_ranges,
    outliers,
    weight_noise,
    without,
)
from fusile.tools.quantize.layers import Layer
from fusile.tools.quantize.rounding import FP8, Format, usable_scale
from fusile.tools.quantize.statistics import Moments, Range

Transform = Callable[[Instruction], Instruction]

_UINT8_STEPS = 255
_BLOCK = 32
_DEVIATIONS = 2.5  # how far the peak of a block typically reaches


def literal(data: ArrayLike) -> Instruction:
    return Literal(np.asarray(data))()


@dataclass(frozen=True)
class Storage:
    """`stored(x)` meets the weights: it is `(x - centres) / factors`, rounded. Both run along the depth."""

    stored: Transform = lambda x: x
    factors: Array | None = None
    centres: Array | None = None
    exact: Sequence[int] = ()  # the places of `x` that meet their weights as floats instead
    restored: Transform | None = None  # `x` from the same bytes, for its other readers


def _moved(rounded: Transform, factors: Array | None, centres: Array | None = None) -> Storage:
    def stored(x: Instruction) -> Instruction:
        x = x if centres is None else Sub()(x, literal(centres))
        return rounded(x if factors is None else Mul()(x, literal(1 / factors)))

    return Storage(stored, factors, centres)


def _through(dtype: DType, x: Instruction, *scale_and_zero: Instruction) -> Instruction:
    return DequantizeLinear()(QuantizeLinear(dtype)(x, *scale_and_zero), *scale_and_zero)


def _scale_and_zero(low: float, high: float) -> tuple[Array, Array]:
    scale = usable_scale(high / _UINT8_STEPS - low / _UINT8_STEPS)
    return scale, np.rint(-low / scale).astype(UINT8)


def fixed_bytes(low: float, high: float) -> Storage:
    """uint8, over a range that holds zero."""

    def stored(x: Instruction) -> Instruction:
        return _through(UINT8, x, *map(literal, _scale_and_zero(low, high)))

    return Storage(stored, restored=stored)


def image_bytes(layer: Layer, seen: Range) -> Storage:
    """Likewise for a convolution. Quiet channels get finer steps, which their weights make up for."""
    if (shares := channel_shares(seen)).min() == 1:
        return fixed_bytes(*seen.ends)
    scale, zero = _scale_and_zero(*seen.ends)
    scales = usable_scale(layer.as_bias(scale * shares))

    def dequantized(by: Array, x: Instruction) -> Instruction:
        return DequantizeLinear()(QuantizeLinear(UINT8)(x, literal(scales), literal(zero)), literal(by), literal(zero))

    factors = (scales / scale).ravel().repeat(prod(layer.dims[2:])).reshape(layer.matrices.shape[:2])
    return Storage(partial(dequantized, scale), factors, restored=partial(dequantized, scales))


def balanced_bytes(weights: Array, format: Format, moments: Moments, ends: tuple[float, float]) -> Storage:
    """Likewise for a matrix product. Each place of the depth is first centred and scaled, if that pays."""
    depth, ones = len(weights), np.ones(len(weights))
    lows, highs = likely_ranges(moments, ends)
    centres = (lows / 2 + highs / 2).astype(FLOAT32)
    lows, highs = lows - centres, highs - centres
    [powers], exact = moments.powers(centred=True), outliers(weights, (moments.highs - moments.lows)[0])
    plain = weight_noise(weights, powers, format, None)(ones)
    plain += input_noise(weights, ends[0] * ones, ends[1] * ones, depth, _UINT8_STEPS)(ones)
    rest = without(exact, weights)
    of_weights = weight_noise(rest, powers, format, None)
    of_inputs = input_noise(rest, lows, highs, depth, _UINT8_STEPS)
    factors = best_factors(highs - lows, lambda x: of_weights(x) + of_inputs(x), plain, exact)
    if factors is None:
        return fixed_bytes(*ends)
    rounded = fixed_bytes((lows / factors).min(initial=0), (highs / factors).max(initial=0)).stored
    return replace(_moved(rounded, factors, centres), exact=exact)


def fixed_float8(low: float, high: float) -> Storage:
    scale = FP8.scales(max(-low, high))
    return Storage(lambda x: _through(FP8.dtype, x, literal(scale)))


def dynamic_bytes(x: Instruction) -> Instruction:
    """uint8, over the range that each call finds in all of `x`."""
    axes, nought, tiny = tuple(range(x.shape.rank)), literal(np.float32(0)), literal(np.finfo(FLOAT32).tiny)
    low, high = Min()(ReduceMin(axes)(x), nought), Max()(ReduceMax(axes)(x), nought)
    scale = Max()(Div()(Sub()(high, low), literal(np.float32(_UINT8_STEPS))), tiny)
    return _through(UINT8, x, scale, QuantizeLinear(UINT8)(Neg()(low), scale))


def block_for(depth: int, group: int | None) -> int:
    """None lies in two groups, and a shallow product is not padded much."""
    return gcd(group or 1 << max(depth - 1, 7).bit_length(), _BLOCK)


def in_blocks(weights: Array, format: Format, group: int | None, block: int, moments: Moments | None) -> Storage:
    """int8 in blocks, or floats if `block` is 0. With `moments`, each place is first scaled, if that pays."""
    rounded: Transform = RoundInBlocks(block) if block else lambda x: x
    if moments is None:
        return Storage(rounded)
    [powers] = moments.powers(centred=False)
    noises, reach = [weight_noise(weights, powers, format, group)], _DEVIATIONS * np.sqrt(powers)
    if block:
        noises.append(input_noise(weights, -reach, reach, block, 2 * RoundInBlocks.limit))

    def noise(factors: Array) -> float:
        return sum(each(factors) for each in noises)

    return _moved(rounded, best_factors(reach, noise, noise(np.ones(len(weights)))))
