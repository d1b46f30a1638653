"""Moving the outliers of a product's inputs into its weights (SmoothQuant, AWQ).

Dividing a place of the inputs by a factor, and multiplying its row of weights by that, leaves the product as it is.
The factors are a power of the inputs' magnitudes: the one for which rounding is expected to add the least noise.
"""

from collections.abc import Callable

import numpy as np

from fusile.ir.dtypes import FLOAT32, Array
from fusile.tools.quantize.rounding import Format
from fusile.tools.quantize.statistics import Moments

_EXPONENTS = 0.25, 0.5, 0.75, 1
_WORTHWHILE = 0.8  # of the noise. A smaller gain would not pay for the multiplication
_SAMPLED_CHANNELS = 256
_MARGIN, _CHANCE_MARGIN = 0.1, 4  # of a place's range. The second is divided by the root of the number of rows
_WIDEST = 1e4  # ratio of a factor to the median one


def likely_ranges(moments: Moments, ends: tuple[float, float]) -> tuple[Array, Array]:
    """For each place of one matrix, within the `ends` of all. Other data will go further than the samples did."""
    [lows], [highs], [means] = moments.lows, moments.highs, moments.means
    below, above = (np.maximum(reach, np.median(reach)) for reach in (means - lows, highs - means))
    stretch = 1 + 2 * (_MARGIN + _CHANCE_MARGIN / np.sqrt(moments.count))
    return (means - stretch * below).clip(*ends), (means + stretch * above).clip(*ends)


def weight_noise(weights: Array, powers: Array, format: Format, group: int | None) -> Callable[[Array], float]:
    """From the factors to the noise that rounding [depth, channels] adds, in squared steps."""
    some = np.abs(weights[:, :: -(-weights.shape[1] // _SAMPLED_CHANNELS)], dtype=np.float64)
    size, levels = group or len(weights), (format.high - format.low) / 2

    def noise(factors: Array) -> float:
        steps = (some * factors[:, np.newaxis]).reshape(-1, size, some.shape[1]).max(1) / levels
        return float((steps**2).mean(1) @ (powers / factors**2).reshape(-1, size).sum(1))

    return noise


def input_noise(weights: Array, lows: Array, highs: Array, block: int, steps: int) -> Callable[[Array], float]:
    """Likewise for inputs within these ranges, of which each `block` shares so many steps."""
    gains, starts = (
        np.einsum("dc,dc->d", weights, weights, dtype=np.float64) / weights.shape[1],
        range(0, len(lows), block),
    )

    def noise(factors: Array) -> float:
        spans = np.maximum.reduceat(highs / factors, starts) - np.minimum.reduceat(lows / factors, starts)
        return float((spans / steps) ** 2 @ np.add.reduceat(gains * factors**2, starts))

    return noise


def best_factors(magnitudes: Array, noise: Callable[[Array], float], unbalanced: float) -> Array | None:
    """None unless they clearly beat the `unbalanced` noise."""
    if not (middle := np.median(magnitudes)) > 0:
        return None
    relative = (magnitudes / middle).clip(1 / 2, _WIDEST)
    best = min((relative**exponent for exponent in (0, *_EXPONENTS)), key=noise)
    return best.astype(FLOAT32) if noise(best) < _WORTHWHILE * unbalanced else None
