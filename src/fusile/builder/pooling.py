"""Pooling."""

from fusile.builder.precision import widened
from fusile.builder.reductions import raised, root
from fusile.builder.value import Value, constant, iota, where
from fusile.builder.windows import Geometry
from fusile.ir.dims import product
from fusile.ir.dtypes import INT64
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
