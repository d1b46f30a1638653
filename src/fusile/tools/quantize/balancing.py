"""Moving the outliers of a product's inputs into its weights (SmoothQuant, AWQ).

Dividing a place of the inputs by a factor, and multiplying its row of weights by that, leaves the product as it is.
The factors are a power of the inputs' magnitudes: the one for which rounding is expected to add the least noise.
A place whose inputs and weights are both huge has nowhere to move, so it is multiplied in floats (LLM.int8).
"""

from collections.abc import Callable, Sequence

import numpy as np

from fusile.ir.dtypes import FLOAT32, Array
from fusile.tools.quantize.rounding import Format
from fusile.tools.quantize.statistics import Moments, Range

_EXPONENTS = np.linspace(0, 1, 9)
_WORTHWHILE = 0.8  # of the noise. A smaller gain would not pay for the multiplication
_SAMPLED_CHANNELS = 256
_MARGIN, _CHANCE_MARGIN = 0.25, 4  # of a place's range. The second is divided by the root of the number of rows
_CHANNEL_MARGIN = 3.5  # times what the samples have reached. A filter may find far more in other images
_LEAST_SHARE = 1 / 16
_WIDEST = 1e4  # ratio of a factor to the median one
_OUTLYING = 8  # times the median place's greatest product
_MOST_OUTLIERS, _PLACES_PER_OUTLIER = 4, 64  # each costs a multiply-add for every result


def likely_ranges(moments: Moments, ends: tuple[float, float]) -> tuple[Array, Array]:
    """For each place of one matrix, within the `ends` of all. Other data will go further than the samples did."""
    [lows], [highs], [means] = moments.lows, moments.highs, moments.means
    below, above = (np.maximum(reach, np.median(reach)) for reach in (means - lows, highs - means))
    stretch = 1 + 2 * (_MARGIN + _CHANCE_MARGIN / np.sqrt(moments.count))
    return (means - stretch * below).clip(*ends), (means + stretch * above).clip(*ends)


def channel_shares(seen: Range) -> Array:
    """Of an image's range, how much each channel needs. The weights have no say, so all its readers agree."""
    low, high = seen.ends
    shares = np.maximum(seen.lows / (low or -np.inf), seen.highs / (high or np.inf))
    return np.asarray((_CHANNEL_MARGIN * np.maximum(shares, np.median(shares))).clip(_LEAST_SHARE, 1), FLOAT32)


def outliers(weights: Array, ranges: Array) -> list[int]:
    """The few places of the depth that are worth keeping in floats."""
    sizes = ranges * np.abs(weights).max(1)
    largest = np.argsort(-sizes)[: min(_MOST_OUTLIERS, len(sizes) // _PLACES_PER_OUTLIER)]
    return sorted(int(place) for place in largest if sizes[place] > _OUTLYING * np.median(sizes))


def without(places: Sequence[int], weights: Array) -> Array:
    """[..., depth, channels], with zeros at these places of the depth."""
    return weights * np.isin(np.arange(weights.shape[-2]), places, invert=True)[:, np.newaxis] if places else weights


def weight_noise(weights: Array, powers: Array, format: Format, group: int | None) -> Callable[[Array], float]:
    """From the factors to the noise that rounding [depth, channels] adds, in squared steps."""
    some = np.abs(weights[:, :: -(-weights.shape[1] // _SAMPLED_CHANNELS)], dtype=np.float64)
    size, levels = group or len(weights), (format.high - format.low) / 2

    def noise(factors: Array) -> float:
        steps = format.peaks((some * factors[:, np.newaxis]).reshape(-1, size, some.shape[1]))[:, 0] / levels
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


def best_factors(
    magnitudes: Array, noise: Callable[[Array], float], unbalanced: float, unused: Sequence[int] = ()
) -> Array | None:
    """None unless they clearly beat the `unbalanced` noise. Places whose weights are `unused` are levelled in full."""
    if not (middle := np.median(magnitudes)) > 0:
        return None
    relative, levelled = (magnitudes / middle).clip(1 / 2, _WIDEST), np.isin(np.arange(len(magnitudes)), unused)
    best: Array = min((relative ** np.where(levelled, 1, exponent) for exponent in _EXPONENTS), key=noise)
    return best.astype(FLOAT32) if noise(best) < _WORTHWHILE * unbalanced else None
