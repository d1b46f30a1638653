"""Rounding weights. Each function takes an array whose last axis shares one scale."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from fusile.ir.dtypes import FLOAT32, INT8, UINT8, Array, finite_range
from fusile.ops.quantize import DequantizeLinear

UINT4 = np.dtype(ml_dtypes.uint4)
FLOAT8 = np.dtype(ml_dtypes.float8_e4m3fn)


class Rounded(NamedTuple):
    steps: Array
    scales: Array  # with a last axis of size 1
    zeros: Array | None = None  # likewise

    @property
    def operands(self) -> list[Array]:
        """Of `dequantizelinear`."""
        return [part for part in self if part is not None]

    @property
    def values(self) -> Array:
        return DequantizeLinear().evaluate(*self.operands)


def usable_scale(scale: Array | float) -> Array:
    """Zeros have no scale of their own, and dividing by a subnormal one overflows."""
    scale = np.asarray(scale, FLOAT32)
    return np.where(np.abs(scale) < np.finfo(FLOAT32).tiny, FLOAT32.type(1), scale)


def _peaks(weights: Array) -> Array:
    return np.asarray(np.abs(weights).max(-1, keepdims=True))


def to_int8(weights: Array, limit: int = 127) -> Rounded:
    scales = usable_scale(_peaks(weights) / limit)
    return Rounded(np.rint(weights / scales).astype(INT8), scales)


def to_float8(weights: Array) -> Rounded:
    _, limit = finite_range(FLOAT8)
    scales = usable_scale(_peaks(weights) / limit)
    return Rounded(np.clip(weights / scales, -limit, limit).astype(FLOAT8), scales)


def to_uint4(weights: Array) -> Rounded:
    """With so few steps, a zero point pays: none is spent beyond the smaller of the two extremes.

    Nothing is clipped. That would lower the weights' error, but a model relies most on its largest weights.
    """
    _, limit = finite_range(UINT4)
    lowest, highest = weights.min(-1, keepdims=True, initial=0), weights.max(-1, keepdims=True, initial=0)
    scales = usable_scale(highest / limit - lowest / limit)
    zeros = np.rint(-lowest / scales)
    steps = (np.rint(weights / scales) + zeros).clip(0, limit)
    return Rounded(steps.astype(UINT8).astype(UINT4), scales, zeros.astype(UINT8).astype(UINT4))
