"""What is kept of the values that a layer has read, in constant memory."""

from collections.abc import Callable

import numpy as np

from fusile.ir.dtypes import FLOAT32, Array

_DROPPED_BITS = 16  # a bin holds the floats that share their other bits, so it is at most 1/128 of its value wide
_BINS = 1 << (32 - _DROPPED_BITS)
_DEEPEST = 8192  # for which covariances are kept, whose memory grows with the square
_LEAST_BATCH = 256  # rows
_PRIOR_ROWS = 8


class Range:
    """Of all elements, and of each channel's. It holds zero, which is what padding is made of."""

    def __init__(self, percentile: float) -> None:
        self._percentile, self.lows, self.highs = percentile, np.zeros(1), np.zeros(1)
        self._counts = np.zeros(_BINS if percentile < 100 else 0, np.int64)

    def add(self, x: Array, channel_axis: int | None = None) -> None:
        others = tuple(axis for axis in range(x.ndim) if axis != channel_axis)
        self.lows, self.highs = np.minimum(self.lows, x.min(others)), np.maximum(self.highs, x.max(others))
        if self._counts.size:
            self._counts += np.bincount((x.view(np.uint32) >> _DROPPED_BITS).ravel(), minlength=_BINS)

    @property
    def ends(self) -> tuple[float, float]:
        """At most 100 - percentile percent of the values lie beyond each."""
        lowest, highest = float(self.lows.min()), float(self.highs.max())
        if not self._counts.size:
            return lowest, highest
        allowed = self._counts.sum() * (100 - self._percentile) / 100
        high, low = (_magnitude_above_all_but(allowed, counts) for counts in np.split(self._counts, 2))
        if not (low or high):  # so sparse a tensor has nothing but its outliers
            return lowest, highest
        return max(-low, lowest), min(high, highest)


def _magnitude_above_all_but(allowed: float, counts: Array) -> float:
    """`counts` are those of one sign, whose bins are in the order of their magnitudes."""
    last = len(counts) - 1 - int(np.searchsorted(counts[::-1].cumsum(), allowed, side="right"))
    return float(np.uint32((last + 1) << _DROPPED_BITS).view(FLOAT32)) if last > 0 else 0.0


class Moments:
    """Of the rows that meet a stack of matrices. What it tells of each place in the depth is [stack, depth]."""

    def __init__(self, stack: int, depth: int) -> None:
        self.count = 0
        self.lows, self.highs = np.full((stack, depth), np.inf), np.full((stack, depth), -np.inf)
        self._sums, self._squares = np.zeros((stack, depth)), np.zeros((stack, depth))
        self._origin: Array = self._sums  # a typical row, which keeps a large mean out of the squares
        self._products = np.zeros((stack, depth, depth), FLOAT32) if depth <= _DEEPEST else None
        self._waiting: list[Array] = []
        self._multiplied = 0

    @np.errstate(over="ignore", invalid="ignore")
    def add(self, rows: Array) -> None:
        """[stack, rows, depth]"""
        if not self.count:
            self._origin = np.median(rows[:, :_LEAST_BATCH:16], axis=1)
        self.count += rows.shape[1]
        self.lows, self.highs = np.minimum(self.lows, rows.min(1)), np.maximum(self.highs, rows.max(1))
        moved = rows - self._origin[:, np.newaxis]
        self._sums += moved.sum(1)
        self._squares += np.einsum("srd,srd->sd", moved, moved)
        self._waiting.append(moved)
        if self.count - self._multiplied >= max(rows.shape[2] // 2, _LEAST_BATCH):
            self._multiply()

    @np.errstate(over="ignore", invalid="ignore")
    def _multiply(self) -> None:
        if self._waiting and self._products is not None:
            rows = np.concatenate(self._waiting, axis=1)
            self._products += rows.swapaxes(1, 2) @ rows
        self._waiting, self._multiplied = [], self.count

    @property
    def are_finite(self) -> bool:
        """The squares may overflow."""
        return bool(np.all(self._squares < np.finfo(FLOAT32).max))

    @property
    def means(self) -> Array:
        return self._origin + self._sums / self.count

    def powers(self, centred: bool) -> Array:
        """The mean squares: about the means, or about zero. The fewer the rows, the more they lean to their median."""
        variances = np.maximum(self._squares / self.count - (self._sums / self.count) ** 2, 0)
        powers = variances if centred else variances + self.means**2
        return np.asarray(powers + np.median(powers, 1, keepdims=True) * (_PRIOR_ROWS / self.count))

    def products(self, centred: bool) -> Array | None:
        """Likewise the mean product of each two places, as [stack, depth, depth]."""
        self._multiply()
        if self._products is None:
            return None
        drift = self._sums / self.count
        covariances = self._products / np.float64(self.count) - _outer(drift)
        return covariances if centred else covariances + _outer(self.means)


def _outer(vectors: Array) -> Array:
    return vectors[:, :, np.newaxis] * vectors[:, np.newaxis]


class Inputs:
    """All that is known of the inputs of a family of layers."""

    def __init__(self, percentile: float) -> None:
        self.range, self.are_finite = Range(percentile), True
        self.moments: Moments | None = None  # until there is an element

    def add(self, x: Array, as_rows: Callable[[Array], Array], channel_axis: int | None) -> None:
        self.are_finite &= bool(np.isfinite(x).all())
        if x.size and self.are_finite:
            rows = as_rows(x)
            self.range.add(x, channel_axis)
            self.moments = self.moments or Moments(len(rows), rows.shape[2])
            self.moments.add(rows)
