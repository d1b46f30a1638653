"""Pooling."""

import math

from fusile.builder.precision import widened
from fusile.builder.reductions import raised, root
from fusile.builder.value import Value, constant, from_sizes, iota, where
from fusile.builder.windows import Geometry
from fusile.ir.dims import Size, exact_quotient, product
from fusile.ir.dtypes import INT64
from fusile.ir.shape import Dims
from fusile.ops.window import MaxPool, SumPool


def max_pool(x: Value, at: Geometry) -> Value:
    return at.pool(MaxPool, x)


def places_of_maxima(x: Value, maxima: Value, at: Geometry, column_major: bool = False) -> Value:
    """For each window, the flat index in its image and channel of the first element that is its maximum."""
    area = product(at.spatial)
    place, inside = constant(0, INT64), constant(True)  # of [positions, taps, positions, taps, ...]
    for axis, size in enumerate(at.spatial):
        along = at.places(axis)
        place = place.unsqueeze(-2, -1) * size + along.at_least(0).at_most(size - 1)
        inside = inside.unsqueeze(-2, -1) & (along >= 0) & (along < size)
    under = x.reshape(*x.dims[:2], area).gather(place, 2)
    taps = range(3, under.rank, 2)
    wins = inside & (under.equals(maxima.unsqueeze(*taps)) | ~under.equals(under))
    first = where(wins, place, area - 1).min(*taps).squeeze(*taps)
    if column_major:
        numbering = iota(area).reshape(*at.spatial[::-1]).transpose(*reversed(range(x.rank - 2)))
        first = numbering.reshape(area).gather(first)
    return first


def average_pool(x: Value, at: Geometry, count_padding: bool, count_overhang: bool = False) -> Value:
    total = at.pool(SumPool, widened(x))
    counted, uncounted = at.spatial, at.pads
    if count_padding:
        counted = tuple(size + a + b for size, a, b in zip(at.spatial, at.before, at.after, strict=True))
        uncounted = (*[0] * len(counted), *at.overhang)
    if all(pad == 0 for pad in uncounted) or (count_padding and count_overhang):
        return (total / product(at.window)).astype(x.dtype)
    return (total / at.pool(SumPool, total.like(1).broadcast(1, 1, *counted), uncounted)).astype(x.dtype)


def lp_pool(x: Value, at: Geometry, p: float) -> Value:
    return root(at.pool(SumPool, raised(widened(x), p)), p).astype(x.dtype)


def global_average_pool(x: Value) -> Value:
    return widened(x).mean(*range(2, x.rank)).astype(x.dtype)


def global_max_pool(x: Value) -> Value:
    return x.max(*range(2, x.rank))


def global_lp_pool(x: Value, *, p: float = 2) -> Value:
    return root(raised(widened(x), p).sum(*range(2, x.rank)), p).astype(x.dtype)


def adaptive_average_pool(x: Value, lengths: Dims) -> Value:
    """Each spatial axis is divided into so many windows, which overlap where the division leaves a rest."""
    if set(lengths) == {1}:
        return global_average_pool(x)
    y = widened(x)
    for axis, length in enumerate(lengths, 2):
        windows, counts = _adaptive_windows(y, axis, length, 0)
        y = (windows.sum(axis + 1) / counts.astype(y.dtype)).squeeze(axis + 1)
    return y.astype(x.dtype)


def adaptive_max_pool(x: Value, lengths: Dims) -> Value:
    if set(lengths) == {1}:
        return global_max_pool(x)
    for axis, length in enumerate(lengths, 2):
        x = _adaptive_windows(x, axis, length, -math.inf)[0].max(axis + 1).squeeze(axis + 1)
    return x


def _adaptive_windows(x: Value, axis: int, length: Size, filler: float) -> tuple[Value, Value]:
    """`x` with [windows, taps] in place of the axis, and the number of elements in each window."""
    size, later = x.dims[axis], [1] * (x.rank - 1 - axis)
    if (taps := exact_quotient(size, length)) is not None:
        return x.reshape(*x.dims[:axis], length, taps, *x.dims[axis + 1 :]), from_sizes(taps)
    windows = iota(length).unsqueeze(1)
    starts, ends = windows * size / length, ((windows + 1) * size + (length - 1)) / length
    places = starts + iota(size // length + 2)
    inside = (places < ends).reshape(*places.dims, *later)
    return where(inside, x.gather(places.at_most(size - 1), axis), filler), (ends - starts).reshape(length, 1, *later)
