"""The lengths that resized axes get, and where their elements lie among the old ones."""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce

import numpy as np

from fusile.builder.context import Context
from fusile.builder.deduction import ROOMY_SIZE
from fusile.builder.value import Value, from_sizes, iota, where
from fusile.errors import FusileError
from fusile.ir.dims import Size, maximum, minimum, typical
from fusile.ir.dtypes import FLOAT32, FLOAT64, INT64
from fusile.ir.guards import Guard


def real(size: Size) -> Value:
    return from_sizes(size).astype(FLOAT64)


@dataclass(frozen=True)
class Axis:
    """An axis that goes from `size` to `length`, at a scale of `numerator / denominator`.

    The scale stays a ratio so that a position halfway between two elements is computed exactly.
    """

    size: Size
    length: Size
    numerator: Size | Value  # a tensor if only the call knows it
    denominator: Size = 1

    @property
    def whole_factor(self) -> int | None:
        if isinstance(self.numerator, Value):
            return None
        factor = typical(self.numerator) // max(typical(self.denominator), 1)
        whole = factor * self.denominator == self.numerator and factor * self.size == self.length
        return factor if whole and factor else None

    @property
    def places(self) -> Value:
        return iota(self.length).astype(FLOAT64)

    @property
    def step(self) -> Value:
        """How far apart the result's elements lie in the input."""
        return self.unscaled(real(1))

    def unscaled(self, x: Value) -> Value:
        return x * self.denominator / self.numerator

    def half_pixel(self, x: Value) -> Value:
        return self.unscaled(x + 0.5) - 0.5

    def half_pixel_symmetric(self, x: Value) -> Value:
        return (real(self.size) - self.unscaled(real(self.length))) / 2 + self.half_pixel(x)

    def align_corners(self, x: Value) -> Value:
        return x * (self.size - 1) / maximum(self.length - 1, 1)

    def cropped(self, x: Value, start: Value, end: Value) -> Value:
        several = start * (self.size - 1) + (end - start) * self.align_corners(x)
        return where(real(self.length) > 1, several, (start + end) / 2 * (self.size - 1))


Plan = dict[int, Axis]


def stretched(x: Value, lengths: Mapping[int, Size]) -> Plan:
    return {at: Axis(x.dims[at], length, length, x.dims[at]) for at, length in lengths.items()}


def in_proportion(x: Value, lengths: Mapping[int, Size], covering: bool) -> Plan:
    """One scale for all these axes: the largest that stays within the lengths, or the smallest that covers them."""
    pairs = [(length, x.dims[at]) for at, length in lengths.items()]
    pick_size, pick_scale = (maximum, Value.at_least) if covering else (minimum, Value.at_most)
    scale = reduce(pick_scale, (real(length) / size for length, size in pairs))

    def rounded(own: Size) -> Size:
        return pick_size(
            *(length if size == own else (2 * own * length + size) // (2 * size) for length, size in pairs)
        )

    return {at: Axis(x.dims[at], rounded(x.dims[at]), scale) for at in lengths}


def scaled(context: Context, size: Size, scale: Value) -> Axis:
    """The length is the float32 product of size and scale, rounded down."""
    if scale.data is None:
        [length] = context.sizes((scale * size).astype(INT64))
        return Axis(size, length, scale.astype(FLOAT64))
    if not 0 < scale.data < np.inf:
        raise FusileError(f"a scale must be positive, not {scale.data}")
    ratio = _simplest_ratio(float(scale.data))
    if ratio == 1:
        length = size
    elif not isinstance(size, int) and (longest := _longest_exact(float(scale.data), ratio)) >= ROOMY_SIZE:
        context.assume(Guard(size, "<=", longest))
        length = size * ratio.numerator // ratio.denominator
    else:
        [length] = context.sizes((scale.astype(FLOAT32) * size).astype(INT64))
    return Axis(size, length, ratio.numerator, ratio.denominator)


def _longest_exact(scale: float, ratio: Fraction) -> int:
    """Up to which size the float32 product with `scale` rounds down to what the product with `ratio` does.

    A whole product is missed if the scale falls short by half of the finest float32 step. Any other lies at least
    1 / denominator from the integers, which two roundings cannot bridge while the numerator stays small.
    """
    if scale == ratio:
        return 2**24 // (ratio.numerator // (ratio.numerator & -ratio.numerator))  # powers of two cost no digits
    return 0 if scale <= ratio * (1 - Fraction(1, 2**25)) else (2**23 - 1) // ratio.numerator


def _simplest_ratio(scale: float) -> Fraction:
    """What a float32 stands for. 0.7 is stored as slightly less, yet it takes 10 elements to 7."""
    candidates = (Fraction(scale).limit_denominator(2**bits) for bits in range(32))
    return next((ratio for ratio in candidates if np.float32(ratio) == scale), Fraction(scale))
