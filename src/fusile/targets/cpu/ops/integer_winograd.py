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

SIZE = 4
_LAST_SCALE = 4  # is left out of the last row, to keep the weights within int16
_FILTER_TRANSFORM = np.rint(24 * winograd.FILTER_TRANSFORMS[SIZE] / [[1], [1], [1], [1], [1], [_LAST_SCALE]])
_GREATEST_WEIGHT = np.iinfo(INT16).max // int(np.abs(_FILTER_TRANSFORM).sum(1).max()) ** 2
_NINTH, _LOST_BITS = pow(9, -1, 1 << 32), 6


def is_exact_for(weights: Array) -> bool:
    """Whether no bytes can take a sum with these weights, of [filters, channels, 3, 3], out of range."""
    greatest = max(int(x.clip(min=0).sum((1, 2, 3), INT64).max()) for x in (weights, -weights)) * np.iinfo(UINT8).max
    return int(np.abs(weights).max()) <= _GREATEST_WEIGHT and greatest <= np.iinfo(INT32).max >> _LOST_BITS


def transform_weights(weights: Array, panels: int, width: int) -> Array:
    """As for floats, but with each two channels in one int32."""
    transformed = winograd.transform_weights(weights, _FILTER_TRANSFORM, panels, width)
    *stack, channels, _ = transformed.shape
    pairs = transformed.reshape(*stack, channels // 2, 2, width).swapaxes(-1, -2)
    return pairs.astype(INT16, order="C").view(INT32)[..., 0]


def transform_output(m: Sequence[Any]) -> list[Any]:
    return winograd.transform_output([*m[:-1], m[-1] * _LAST_SCALE])


def unscaled(total: Any) -> Any:
    return total * _NINTH >> _LOST_BITS


@dataclass(frozen=True, kw_only=True)
class IntegerWinograd(winograd.WinogradConvolution, name="integer_winograd"):
    """`op(x, weights, padding)`: the convolution of the bytes `x`, with the byte `padding` around them."""

    def infer(self, x: Shape, weights: Shape, *padding: Shape) -> Shape:
        return self._result(retyped(x, INT32), self.filters, winograd.WINDOW)

    def evaluate(self, x: Array, weights: Array, *padding: Array) -> Array:
        halves = np.ascontiguousarray(weights)[..., np.newaxis].view(INT16).swapaxes(-1, -2)
        weights = halves.reshape(*weights.shape[:3], x.shape[1], -1).astype(FLOAT64)
        totals = self._convolve(x.astype(FLOAT64), weights, padding[0].item(), transform_output)
        return np.asarray(unscaled(totals.astype(INT64).astype(INT32)))
