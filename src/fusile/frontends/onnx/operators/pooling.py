"""Pooling."""

from fusile.builder.value import Value, apply, constant, iota, where
from fusile.frontends.onnx.operators.normalization import raised, root, widened
from fusile.frontends.onnx.operators.windows import Geometry
from fusile.frontends.onnx.registry import Ints, Sizes, imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dims import product
from fusile.ir.dtypes import INT64
from fusile.ops.scatter import Scatter
from fusile.ops.window import MaxPool, SumPool


def _geometry(
    site: Site, x: Value, window: Ints, auto_pad: str, pads: Ints, strides: Ints, dilations: Ints, ceil_mode: int
) -> Geometry:
    at = Geometry(x.dims[2:], window, auto_pad, pads, strides, dilations, ceil_mode)
    if not ceil_mode:
        at.keep_long_windows(site)
    return at


@imports("MaxPool")
def max_pool(
    site: Site,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> list[Value]:
    at = _geometry(site, x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    y = at.pool(MaxPool, x)
    return [y, _places_of_maxima(x, y, at, column_major=bool(storage_order))] if site.wants(1) else [y]


def _places_of_maxima(x: Value, maxima: Value, at: Geometry, column_major: bool) -> Value:
    """For each window, the flat index in `x` of the first element that is its maximum."""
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
    return first + iota(x.dims[0] * x.dims[1]).reshape(*x.dims[:2], *[1] * (x.rank - 2)) * area


@imports("AveragePool")
def average_pool(
    site: Site,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """An overhang is neither input nor padding. Only before opset 19, and without `ceil_mode`, is it ever counted."""
    at = _geometry(site, x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    total = at.pool(SumPool, widened(x))
    counted, uncounted = at.spatial, at.pads
    if count_include_pad:
        counted = tuple(size + a + b for size, a, b in zip(at.spatial, at.before, at.after, strict=True))
        uncounted = (*[0] * len(counted), *at.overhang)
    if all(pad == 0 for pad in uncounted) or (count_include_pad and not ceil_mode and site.opset < 19):
        return (total / product(kernel_shape)).astype(x.dtype)
    return (total / at.pool(SumPool, total.like(1).broadcast(1, 1, *counted), uncounted)).astype(x.dtype)


@imports("LpPool")
def lp_pool(
    site: Site,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: float = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    at = _geometry(site, x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    return root(at.pool(SumPool, raised(widened(x), p)), p).astype(x.dtype)


@imports("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return widened(x).mean(*range(2, x.rank)).astype(x.dtype)


@imports("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return x.max(*range(2, x.rank))


@imports("GlobalLpPool")
def global_lp_pool(x: Value, *, p: float = 2) -> Value:
    return root(raised(widened(x), p).sum(*range(2, x.rank)), p).astype(x.dtype)


@imports("MaxUnpool", since=9)
def max_unpool(
    x: Value, indices: Value, output_shape: Sizes = (), *, kernel_shape: Ints, pads: Ints = (), strides: Ints = ()
) -> Value:
    at = Geometry(x.dims[2:], kernel_shape, pads=pads, strides=strides)
    axes = zip(at.spatial, at.strides, at.window, at.before, at.after, strict=True)
    spatial = [(size - 1) * stride + taps - before - after for size, stride, taps, before, after in axes]
    dims = output_shape or (*x.dims[:2], *spatial)
    return apply(Scatter(from_end=False), x.like(0).broadcast(product(dims)), x, indices).reshape(*dims)
