"""The kernel that pools regions of interest from bilinear samples, with the channels in the lanes."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from fusile.ir.dims import Size
from fusile.ir.dtypes import INT64, DType, working_type
from fusile.ops.pointwise import Max
from fusile.ops.roi import MOST_SAMPLES, RoiAlign
from fusile.targets.cpu.codegen.kernel import TASK_ELEMENTS, Kernel
from fusile.targets.cpu.codegen.tensor import Lanes, Tensor
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.kernels.blend import channel_lanes
from fusile.targets.cpu.kernels.gather import checked_index
from fusile.targets.cpu.kernels.pointwise import combine
from fusile.targets.cpu.kernels.registry import kernel


class _Axis:
    """For each bin of one box along one axis, the pixels that it draws on and their weights.

    In a mean, samples that share a pixel share its entry. That is about half of them, on each axis.
    """

    def __init__(self, k: Kernel, op: RoiAlign, bins: int, size: Size, dtype: DType) -> None:
        self.k, self.op, self.bins, self.size = k, op, bins, size
        capacity = 2 * (min(op.samples * bins, MOST_SAMPLES) if op.samples > 0 else MOST_SAMPLES)
        self.pixels, self.weights = k.scratch(INT64, capacity), k.scratch(dtype, capacity)
        self.starts, self.count = k.scratch(INT64, bins + 1), k.var(0)

    def place(self, start: Value, end: Value) -> Value:
        """Fills the lists, and returns the number of samples in a bin."""
        k, op, dtype = self.k, self.op, start.dtype
        k.fail_if(~((abs(start) < np.inf) & (abs(end) < np.inf)))
        start, end = (start - 0.5, end - 0.5) if op.half_pixel else (start, end)
        width = (end - start if op.half_pixel else (end - start).at_least(1)) / self.bins
        real = width.like(op.samples) if op.samples > 0 else width.intrinsic("ceil").at_least(0)
        k.fail_if(real * self.bins > MOST_SAMPLES)
        samples, self.count.value = real.convert(INT64), k.index(0)
        self.starts[[0]] = self.count.value
        with k.loop(self.bins) as bin_:
            with k.loop(samples) as sample:
                place = start + width * (bin_.convert(dtype) + (sample.convert(dtype) + 0.5) / real)
                near = ((place >= -1) & (place <= self.size)).convert(dtype)
                place = (place > 0).select(place.at_most(self.size - 1), 0)
                low = place.convert(INT64).at_most(self.size - 1)
                fraction = place - low.convert(dtype)
                self._add(bin_, low, (1 - fraction) * near)
                self._add(bin_, (low + 1).at_most(self.size - 1), fraction * near)
            self.starts[[bin_ + 1]] = self.count.value
        return samples

    def _add(self, bin_: Value, pixel: Value, weight: Value) -> None:
        slot = count = self.count.value
        self.pixels[[count]], self.weights[[count]] = pixel, weight.like(0)
        for back in () if self.op.largest else (1, 2):
            earlier = (count - back).at_least(self.starts[[bin_]])
            slot = self.pixels[[earlier]].equals(pixel).select(earlier, slot)
        self.weights[[slot]] += weight
        self.count.value = count + slot.equals(count).convert(INT64)

    @contextmanager
    def taps(self, bin_: Value) -> Iterator[tuple[Value, Value]]:
        with self.k.loop(self.starts[[bin_ + 1]], start=self.starts[[bin_]]) as at:
            yield self.pixels[[at]], self.weights[[at]]


@kernel(RoiAlign)
def roi_align(k: Kernel, op: RoiAlign, result: Tensor, images: Tensor, boxes: Tensor, indices: Tensor) -> None:
    dtype, (count, channels, *bins) = working_type(images.dtype), result.dims
    rows, columns = (_Axis(k, op, *axis, dtype) for axis in zip(op.bins, images.dims[2:], strict=True))
    lanes = channel_lanes(k, channels, dtype)

    def pooled(image: Tensor, at: Lanes, row: Value, column: Value) -> Value:
        total = k.var(k.constant(-np.inf if op.largest else 0, dtype).splat(lanes))
        with rows.taps(row) as (y, down), columns.taps(column) as (x, across):
            term = image[at, y, x] * (down * across)
            total.value = combine(Max(), total.value, term) if op.largest else total.value + term
        return total.value

    with k.parallel([count], TASK_ELEMENTS) as (box,):
        image = images.at(checked_index(k, indices[[box]], images.dims[0]))
        # Unrounded, a product could make a box a little wider than a whole number of samples.
        left, top, right, bottom = ((boxes[box, at].convert(dtype) * op.scale).rounded() for at in range(4))
        samples = rows.place(top, bottom) * columns.place(left, right)
        share = 1 if op.largest else 1 / samples.convert(dtype)
        for at in k.vector_loop(channels, lanes):
            with k.nest(bins) as bin_:
                result[box, at, *bin_] = (samples > 0).select(pooled(image, at, *bin_) * share, 0)
