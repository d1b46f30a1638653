"""Rounding weights. Each function takes an array whose last axis shares one scale."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from fusile.ir.dtypes import FLOAT32, Array, finite_range

INT8 = np.dtype(np.int8)
INT4 = np.dtype(ml_dtypes.int4)
FLOAT8 = np.dtype(ml_dtypes.float8_e4m3fn)

_INT4_PEAKS = (7.0, 7.5, 8.0, 8.5, 9.0)  # how many steps from zero the largest weight of a group may be put


class Rounded(NamedTuple):
    steps: Array
    scales: Array  # with a last axis of size 1

    @property
    def values(self) -> Array:
        return self.steps.astype(FLOAT32) * self.scales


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


def to_int4(weights: Array) -> Rounded:
    """A scale's sign puts the largest weight on the negative side, which has one step more.

    Clipping that weight a little buys finer steps for the rest, so several scales are tried.
    """
    lowest, highest = weights.min(-1, keepdims=True), weights.max(-1, keepdims=True)
    peaks = np.where(highest > -lowest, highest, lowest)
    best, least_errors = np.ones_like(peaks), np.full_like(peaks, np.inf)
    for distance in _INT4_PEAKS:
        scales = usable_scale(peaks / -distance)
        misses = weights / scales
        misses -= _int4_steps(misses)
        errors = np.einsum("...i,...i", misses, misses)[..., np.newaxis] / distance**2
        best, least_errors = np.where(errors < least_errors, scales, best), np.minimum(errors, least_errors)
    return Rounded(_int4_steps(weights / best).astype(INT8).astype(INT4), best)


def _int4_steps(ratios: Array) -> Array:
    return np.asarray(np.rint(ratios).clip(*finite_range(INT4)))
