"""Reading a tensor between its elements: what Resize, GridSample and DeformConv share."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from fusile.builder.value import Value, apply, iota, where
from fusile.ir.dims import Size, product
from fusile.ir.dtypes import FLOAT32, FLOAT64, INT64, DType, is_float, working_type
from fusile.ops.pointwise import Ceil, Floor


@dataclass(frozen=True)
class Tap:
    """One neighbour on one axis. Its place is a whole number, as a float, and may lie outside the axis."""

    place: Value
    weight: Value

    def inside(self, size: Size) -> Value:
        return (self.place >= 0) & (self.place < size)

    def index(self, size: Size) -> Value:
        return nearest_index(self.place, size)


@dataclass(frozen=True)
class Filter:
    weight: Callable[[Value], Value]  # of a neighbour, by its distance
    radius: int

    def taps(self, position: Value) -> list[Tap]:
        base = floor(position)
        offsets = range(1 - self.radius, 1 + self.radius)
        return [Tap(base + offset, self.weight(abs(position - base - offset))) for offset in offsets]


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


def sample(images: Value, taps: Sequence[Sequence[Tap]], *, zero_outside: bool) -> Value:
    """Blends the pixels of [batch, *spatial, channels] into [batch, *points, channels].

    Each spatial axis has its taps, of [batch, *points]. Outside an image lie zeros, or else its nearest pixels.
    """
    batch, *spatial, channels = images.dims
    pixels = images.reshape(batch * product(spatial), channels)
    image = iota(batch).unsqueeze(*range(1, taps[0][0].place.rank))

    def term(corner: Sequence[Tap]) -> Value:
        row = image
        for tap, size in zip(corner, spatial, strict=True):
            row = row * size + tap.index(size)
        pixel = pixels.gather(row)
        if zero_outside:
            inside = reduce(Value.__and__, map(Tap.inside, corner, spatial))
            pixel = where(inside.unsqueeze(-1), pixel, 0)
        return pixel * reduce(Value.__mul__, (tap.weight for tap in corner)).astype(pixel.dtype).unsqueeze(-1)

    return reduce(Value.__add__, map(term, itertools.product(*taps)))
