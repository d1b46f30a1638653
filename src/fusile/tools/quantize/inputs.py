"""How a layer's input is stored in each mode."""

from collections.abc import Callable
from dataclasses import dataclass
from math import gcd

import numpy as np
from numpy.typing import ArrayLike

from fusile.ir.builtins import Literal
from fusile.ir.dtypes import FLOAT32, UINT8, Array, DType
from fusile.ir.module import Instruction
from fusile.ops.pointwise import Div, Max, Min, Mul, Neg, Sub
from fusile.ops.quantize import DequantizeLinear, QuantizeLinear, RoundInBlocks
from fusile.ops.reduce import ReduceMax, ReduceMin
from fusile.tools.quantize.balancing import best_factors, input_noise, likely_ranges, weight_noise
from fusile.tools.quantize.rounding import FP8, Format, usable_scale
from fusile.tools.quantize.statistics import Moments

Transform = Callable[[Instruction], Instruction]

_UINT8_STEPS = 255
_BLOCK = 32
_DEVIATIONS = 2.5  # how far the peak of a block typically reaches


def literal(data: ArrayLike) -> Instruction:
    return Literal(np.asarray(data))()


@dataclass(frozen=True)
class Storage:
    """The weights meet `rounded((x - centres) / factors)`. Both vectors run along the depth."""

    rounded: Transform = lambda x: x
    factors: Array | None = None
    centres: Array | None = None

    def __call__(self, x: Instruction) -> Instruction:
        x = x if self.centres is None else Sub()(x, literal(self.centres))
        return self.rounded(x if self.factors is None else Mul()(x, literal(1 / self.factors)))


def _through(dtype: DType, x: Instruction, *scale_and_zero: Instruction) -> Instruction:
    return DequantizeLinear()(QuantizeLinear(dtype)(x, *scale_and_zero), *scale_and_zero)


def fixed_bytes(low: float, high: float) -> Storage:
    """uint8, over a range that holds zero."""
    scale = usable_scale(high / _UINT8_STEPS - low / _UINT8_STEPS)
    zero = np.rint(-low / scale).astype(UINT8)
    return Storage(lambda x: _through(UINT8, x, literal(scale), literal(zero)))


def balanced_bytes(weights: Array, format: Format, moments: Moments, ends: tuple[float, float]) -> Storage:
    """Likewise, but each place of the depth is first centred and scaled, if that pays."""
    depth, ones = len(weights), np.ones(len(weights))
    centres = moments.means[0].clip(*ends).astype(FLOAT32)
    lows, highs = (end - centres for end in likely_ranges(moments, ends))
    of_weights = weight_noise(weights, moments.powers(centred=True)[0], format, None)
    plain = input_noise(weights, ends[0] * ones, ends[1] * ones, depth, _UINT8_STEPS)
    centred = input_noise(weights, lows, highs, depth, _UINT8_STEPS)
    factors = best_factors(highs - lows, lambda x: of_weights(x) + centred(x), of_weights(ones) + plain(ones))
    if factors is None:
        return fixed_bytes(*ends)
    return Storage(
        fixed_bytes((lows / factors).min(initial=0), (highs / factors).max(initial=0)).rounded, factors, centres
    )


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

    return Storage(rounded, best_factors(reach, noise, noise(np.ones(len(weights)))))
