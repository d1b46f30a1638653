"""Winograd's F(4,3) on integers, exactly.

The transformed bytes and weights fit int16. The weights' transform is scaled to be whole, so a tile comes out as 576
times the true sums, modulo 2^32. The factor of 9 has an inverse there, and the factor of 64 costs six bits of range.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusile.ir.dtypes import FLOAT64, INT16, INT32, INT64, UINT8, Array
from fusile.ir.shape import Shape
from fusile.ops.quantized_products import retyped
from fusile.targets.cpu.ops import winograd
from fusile.targets.cpu.ops.packed import as_words, from_words

SIZE = 4
_LAST_SCALE = 4  # is left out of the last row, to keep the weights within int16
_FILTER_TRANSFORM = np.rint(24 * winograd.FILTER_TRANSFORMS[SIZE] / [[1], [1], [1], [1], [1], [_LAST_SCALE]])
_GREATEST_WEIGHT = np.iinfo(INT16).max // int(np.abs(_FILTER_TRANSFORM).sum(1).max()) ** 2
_NINTH, _LOST_BITS = pow(9, -1, 1 << 32), 6


def is_exact_for(weights: Array) -> bool:
    """Whether no bytes can take a sum with these weights, of [filters, channels, 3, 3], out of range."""
    greatest = max(int(x.clip(min=0).sum((1, 2, 3), INT64).max()) for x in (weights, -weights)) * np.iinfo(UINT8).max
    return int(np.abs(weights).max()) <= _GREATEST_WEIGHT and greatest <= np.iinfo(INT32).max >> _LOST_BITS


def transform_weights(weights: Array, axes: Sequence[winograd.TiledAxis], panels: int, width: int) -> Array:
    """As for floats, but with each two channels in one int32."""
    return as_words(winograd.transform_weights(weights, axes, _FILTER_TRANSFORM, 1, panels, width).astype(INT16))


def transform_output(m: Sequence[Any]) -> list[Any]:
    return winograd.transform_output([*m[:-1], m[-1] * _LAST_SCALE])


def unscaled(total: Any) -> Any:
    return total * _NINTH >> _LOST_BITS


@dataclass(frozen=True, kw_only=True)
class IntegerWinograd(winograd.WinogradConvolution, name="integer_winograd"):
    """`op(x, weights, padding)`: the convolution of the bytes `x`, with the byte `padding` around them."""

    def infer(self, x: Shape, weights: Shape, *padding: Shape) -> Shape:
        return self._result(retyped(x, INT32), self.filters, self.window)

    def evaluate(self, x: Array, weights: Array, *padding: Array) -> Array:
        weights = from_words(weights, INT16).astype(FLOAT64)
        totals = self._convolve(x.astype(FLOAT64), weights, padding[0].item(), transform_output)
        return np.asarray(unscaled(totals.astype(INT64).astype(INT32)))
