"""Convolution by Winograd's minimal filtering, along one axis or two.

Along an axis, a tile of `size` results takes `size` + 2 multiplications for three taps instead of 3 `size`. A longer
window is cut into chunks of three taps. Chunks, and the taps of the other axes, count as more channels. The transforms
below work alike on arrays and on a kernel's values.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from fusile.ir.dims import Size, all_static, ceil_divide, product, static
from fusile.ir.dtypes import FLOAT32, Array
from fusile.ir.shape import Shape
from fusile.ops.window import Windowed
from fusile.targets.cpu.ops.packed import Pack, Tiled, extended

Transform = Callable[[Sequence[Any]], list[Any]]

_TAPS = 3

# For the interpolation points 0, 1, -1, (2, -2) and infinity.
FILTER_TRANSFORMS = {
    2: np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
    4: np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
}
SIZES = tuple(FILTER_TRANSFORMS)


def transform_input(d: Sequence[Any]) -> list[Any]:
    if len(d) == 1:
        return list(d)
    if len(d) == 4:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]
    even, odd = d[4] - 4 * d[2], d[3] - 4 * d[1]
    far_even, far_odd = d[4] - d[2], d[3] - d[1]
    first, last = 4 * (d[0] - d[2]) + far_even, (d[5] - d[3]) - 4 * far_odd
    return [first, even + odd, even - odd, far_even + 2 * far_odd, far_even - 2 * far_odd, last]


def transform_output(m: Sequence[Any]) -> list[Any]:
    if len(m) == 1:
        return list(m)
    even, odd = m[1] + m[2], m[1] - m[2]
    if len(m) == 4:
        return [m[0] + even, odd - m[3]]
    far_even, far_odd = m[3] + m[4], m[3] - m[4]
    return [m[0] + even + far_even, odd + 2 * far_odd, even + 4 * far_even, odd + 8 * far_odd + m[5]]


@dataclass(frozen=True)
class TiledAxis:
    """A spatial axis in tiles of `size` results. With a size of 1, it is not transformed, and may have a stride."""

    size: int
    window: int
    stride: int
    dilation: int

    @property
    def taps(self) -> int:
        return 1 if self.size == 1 else _TAPS

    @property
    def span(self) -> int:
        return self.size + self.taps - 1

    @property
    def chunks(self) -> int:
        return -(-self.window // self.taps)

    @property
    def gap(self) -> int:
        """Between the results of a tile. Under a dilated window, so many tiles are interleaved."""
        return 1 if self.size == 1 else self.dilation

    def tiles(self, results: Size) -> Size:
        return ceil_divide(results, self.size * self.gap) * self.gap

    def result(self, tile: Any, step: Any) -> Any:
        return (tile // self.gap * self.size + step) * self.gap + tile % self.gap

    def source(self, tile: Any, chunk: Any, step: Any) -> Any:
        """The place in the padded input."""
        return self.result(tile, 0) * self.stride + (chunk * self.taps + step) * self.dilation


def tiled_axes(op: Windowed, window: Sequence[int], sizes: Sequence[int]) -> list[TiledAxis]:
    return [TiledAxis(*axis) for axis in zip(sizes, window, op.strides, op.dilations, strict=True)]


def transform_weights(
    weights: Array, axes: Sequence[TiledAxis], transform: Array, groups: int, panels: int, width: int
) -> Array:
    """[filters, channels, *window] as [group, set of `panels` panels, place in the tile, panel, depth, filter].

    That is the order in which the kernel reads them.
    """
    rank, (filters, channels, *_) = len(axes), weights.shape
    for at, axis in enumerate(axes):
        weights = extended(weights, 2 + at, axis.taps)
    cut = weights.reshape(groups, filters // groups, channels, *(n for axis in axes for n in (axis.chunks, axis.taps)))
    by_tap = cut.transpose(0, *range(4, 3 + 2 * rank, 2), *range(3, 3 + 2 * rank, 2), 2, 1)
    whole = reduce(np.kron, (transform if axis.size > 1 else np.ones((1, 1)) for axis in axes)).astype(FLOAT32)
    places, taps = whole.shape
    packed = Pack(panels * width).evaluate(by_tap.reshape(groups, taps, -1, filters // groups))
    _, _, sets, depth, _ = packed.shape
    in_sets = packed.reshape(groups, taps, sets, depth, panels, width).transpose(0, 2, 1, 4, 3, 5)
    transformed: Array = whole @ in_sets.reshape(groups, sets, taps, -1)
    return transformed.reshape(groups, sets, places, panels, depth, width)


def _along(transform: Transform, x: Array, axis: int) -> Array:
    return np.stack(transform(list(np.moveaxis(x, axis, 0))), axis)


@dataclass(frozen=True, kw_only=True)
class WinogradConvolution(Windowed, Tiled, name="winograd_convolution"):
    """A task takes at most `block_tiles` tiles. If that gives fewer than `least_tasks`, the filters are split too."""

    window: tuple[int, ...]
    sizes: tuple[int, ...]  # of a tile, on each axis
    groups: int
    filters: int
    block_tiles: int
    least_tasks: int

    @property
    def axes(self) -> list[TiledAxis]:
        return tiled_axes(self, self.window, self.sizes)

    def infer(self, x: Shape, weights: Shape) -> Shape:
        return self._result(x, self.filters, self.window)

    def evaluate(self, x: Array, weights: Array) -> Array:
        return self._convolve(x, weights, 0, transform_output)

    def _convolve(self, x: Array, weights: Array, padding: float, transform_back: Transform) -> Array:
        lengths, share = all_static(self.positions(x.shape[2:], self.window)), self.filters // self.groups
        counts = [static(axis.tiles(length)) for axis, length in zip(self.axes, lengths, strict=True)]
        groups, sets, places, panels, depth, width = weights.shape
        matrices = weights.transpose(0, 2, 4, 1, 3, 5).reshape(groups, places, depth, sets * panels * width)
        tiles = self._transformed(x, counts, padding).reshape(groups, places, len(x) * prod(counts), depth)
        spans, rank = [axis.span for axis in self.axes], len(counts)
        sums = (tiles @ matrices[..., :share]).reshape(groups, *spans, len(x), *counts, share)
        y = sums.transpose(1 + rank, 0, -1, *(n for at in range(rank) for n in (2 + rank + at, 1 + at)))
        y = y.reshape(len(x), self.filters, *y.shape[3:])
        for at, (axis, count, length) in enumerate(zip(self.axes, counts, lengths, strict=True), 2):
            y = _along(transform_back, y, at + 1)
            order = np.argsort(axis.result(*np.ogrid[:count, : axis.size]), None)[:length]
            y = y.reshape(*y.shape[:at], count * axis.size, *y.shape[at + 2 :]).take(order, at)
        return y

    def _transformed(self, x: Array, counts: Sequence[int], padding: float) -> Array:
        """[group, *place in the tile, batch, *tile, *chunk, channel]"""
        x = np.pad(x, [(0, 0), (0, 0), *[(0, 1)] * len(counts)], constant_values=padding)
        x = x.reshape(len(x), self.groups, x.shape[1] // self.groups, *x.shape[2:])
        starts = range(3, 3 + 3 * len(counts), 3)
        for at, axis, count, pad in zip(starts, self.axes, counts, all_static(self.pads), strict=False):
            sources = axis.source(*np.ogrid[:count, : axis.chunks, : axis.span]) - pad
            x = x.take(sources.clip(-1, x.shape[at] - 1), at)  # either end is the one element of padding
        for at in starts:
            x = _along(transform_input, x, at + 2)
        return x.transpose(1, *(at + 2 for at in starts), 0, *starts, *(at + 1 for at in starts), 2)

    def flops(self, result: Shape, x: Shape, *others: Shape) -> Size:
        """Those that the products execute, which are fewer than the direct way's."""
        batch, filters, *lengths = result.dims
        steps = (axis.tiles(length) * axis.span * axis.chunks for axis, length in zip(self.axes, lengths, strict=True))
        return 2 * batch * product(steps) * (x.dims[1] // self.groups) * filters
