"""Reading a tensor between its elements: what resizing, grid sampling and deformable convolutions share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusile.builder.value import Value, apply, iota, where
from fusile.ir.dims import Size
from fusile.ir.dtypes import FLOAT32, FLOAT64, INT64, DType, is_float, working_type
from fusile.ops.blend import Blend
from fusile.ops.pointwise import Ceil, Floor


@dataclass(frozen=True)
class Taps:
    """The neighbours of points on one axis, as [taps, *points]. A place is a whole float, on the axis or off it."""

    place: Value
    weight: Value

    def inside(self, size: Size) -> Value:
        return (self.place >= 0) & (self.place < size)

    def index(self, size: Size) -> Value:
        return nearest_index(self.place, size)

    def within(self, size: Size) -> Taps:
        """The same total weight, with none outside the axis."""
        weight = where(self.inside(size), self.weight, 0)
        return Taps(self.place, weight / weight.sum(0))


@dataclass(frozen=True)
class Filter:
    weight: Callable[[Value], Value]  # of a neighbour, by its distance
    radius: int

    def taps(self, position: Value) -> Taps:
        base, offsets = floor(position), _offsets(self.radius, position)
        return Taps(base + offsets, self.weight(abs(position - base - offsets)))

    def widened_taps(self, position: Value, widening: Value, radius: Size) -> Taps:
        """For antialiasing. `radius` is the filter's own times `widening`, rounded up."""
        places = floor(position) + _offsets(radius, position)
        weights = self.weight(abs(places - position) / widening)
        return Taps(places, weights / weights.sum(0))


def _offsets(radius: Size, position: Value) -> Value:
    return (iota(2 * radius) + (1 - radius)).astype(position.dtype).unsqueeze(*range(1, 1 + position.rank))


LINEAR = Filter(lambda distance: (1 - distance).at_least(0), radius=1)


def cubic(a: float) -> Filter:
    """Keys' cubic convolution, whose slope at a distance of 1 is `a`."""

    def weight(d: Value) -> Value:
        near = ((a + 2) * d - (a + 3)) * d * d + 1
        far = a * (d - 1) * (d - 2) * (d - 2)
        return where(d <= 1, near, where(d >= 2, 0, far))

    return Filter(weight, radius=2)


def floor(x: Value) -> Value:
    return apply(Floor(), x)


def ceil(x: Value) -> Value:
    return apply(Ceil(), x)


def nearest_index(place: Value, size: Size) -> Value:
    """A whole number, moved onto an axis of `size`. A NaN, which no comparison lets through, becomes 0."""
    return where(place > 0, place.at_most(size - 1), 0).astype(INT64)


def blending_type(dtype: DType) -> DType:
    """The float type in which elements of `dtype` are interpolated."""
    return working_type(dtype) if is_float(dtype) else FLOAT32 if dtype.itemsize < 4 else FLOAT64


def sample(images: Value, each_axis: Sequence[Taps], *, zero_outside: bool) -> Value:
    """Blends the pixels of [batch, *spatial, channels] into [batch, *points, channels], of the `blending_type`.

    The taps of each spatial axis broadcast to [taps, batch, *points]. Outside an image lie zeros, or else its nearest
    pixels.
    """
    batch, *spatial, _ = images.dims
    tables = []
    for taps, size in zip(each_axis, spatial, strict=True):
        index = where(taps.inside(size), taps.place, -1).astype(INT64) if zero_outside else taps.index(size)
        dims = (index.dims[0], batch, *index.dims[2:])
        tables += [index.broadcast(*dims), taps.weight.astype(blending_type(images.dtype)).broadcast(*dims)]
    return apply(Blend(), images, *tables)
