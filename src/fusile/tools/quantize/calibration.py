"""What the layers' inputs look like on the calibration data."""

from collections.abc import Sequence

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dtypes import FLOAT32, Array
from fusile.ir.module import Module
from fusile.tools.quantize.layers import Layer, copied
from fusile.tools.quantize.runner import Runner
from fusile.tools.quantize.samples import Sample

_DROPPED_BITS = 16  # a bin holds the floats that share their other bits, so it is at most 1/128 of its value wide
_BINS = 1 << (32 - _DROPPED_BITS)


class Statistics:
    """Of one tensor, over any number of samples, in constant memory."""

    def __init__(self, channel_axis: int, percentile: float) -> None:
        self._channel_axis, self._percentile = channel_axis, percentile
        self._lowest = self._highest = 0.0  # a range must hold zero, which is what padding is made of
        self._sums: Array = np.zeros(1)
        self._counts = np.zeros(_BINS if percentile < 100 else 0, np.int64)
        self.rows = 0

    def add(self, x: Array) -> None:
        if not x.size:
            return
        self._lowest, self._highest = min(self._lowest, float(x.min())), max(self._highest, float(x.max()))
        self._sums = self._sums + x.sum(tuple({*range(x.ndim)} - {self._channel_axis}), np.float64)
        self.rows += x.size // x.shape[self._channel_axis]
        if self._counts.size:
            self._counts += np.bincount((x.view(np.uint32) >> _DROPPED_BITS).ravel(), minlength=_BINS)

    @property
    def channel_means(self) -> Array:
        return self._sums / self.rows

    @property
    def range(self) -> tuple[float, float]:
        """At most 100 - percentile percent of the values lie beyond each end."""
        if not self._counts.size:
            return self._lowest, self._highest
        allowed = self._counts.sum() * (100 - self._percentile) / 100
        high, low = (_magnitude_above_all_but(allowed, counts) for counts in np.split(self._counts, 2))
        if not (low or high):  # so sparse a tensor has nothing but its outliers
            return self._lowest, self._highest
        return max(-low, self._lowest), min(high, self._highest)


def _magnitude_above_all_but(allowed: float, counts: Array) -> float:
    """`counts` are those of one sign, whose bins are in the order of their magnitudes."""
    last = len(counts) - 1 - int(np.searchsorted(counts[::-1].cumsum(), allowed, side="right"))
    return float(np.uint32((last + 1) << _DROPPED_BITS).view(FLOAT32)) if last > 0 else 0.0


def calibrate(
    module: Module, layers: Sequence[Layer], samples: Sequence[Sample], percentile: float, runner: Runner
) -> dict[Layer, Statistics]:
    """The statistics of each product's input."""
    products = [layer for layer in layers if not layer.is_table]
    if not products:
        return {}
    first_readers = {(layer.input, layer.channel_axis): layer for layer in reversed(products)}
    found = {(x, axis): Statistics(axis, percentile) for x, axis in first_readers}
    probe, twins = copied(module)
    probe.set_inputs(probe.seal(), [twins[x] for x, _ in found])
    run = runner.compile(probe, "calibrating")
    for sample in runner.track(samples, "calibrating"):
        for key, value in reversed(list(zip(found, run(sample), strict=True))):
            if not np.isfinite(value := value.astype(FLOAT32, copy=False)).all():
                name = first_readers[key].name
                raise FusileError(f"On the calibration data, the input of the layer {name!r} holds NaN or infinity.")
            found[key].add(value)
    if unseen := [layer.name for key, layer in first_readers.items() if not found[key].rows]:
        raise FusileError(f"On the calibration data, the input of the layer {unseen[-1]!r} is always empty.")
    return {layer: found[layer.input, layer.channel_axis] for layer in products}
