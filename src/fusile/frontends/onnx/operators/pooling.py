"""Pooling."""

from fusile.builder import pooling
from fusile.builder.value import Value, apply, iota
from fusile.builder.windows import Geometry
from fusile.frontends.onnx.registry import Ints, Sizes, imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dims import product
from fusile.ops.scatter import Scatter

imports("GlobalAveragePool")(pooling.global_average_pool)
imports("GlobalLpPool")(pooling.global_lp_pool)
imports("GlobalMaxPool")(pooling.global_max_pool)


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
    y = pooling.max_pool(x, at)
    if not site.wants(1):
        return [y]
    planes = iota(x.dims[0] * x.dims[1]).reshape(*x.dims[:2], *[1] * (x.rank - 2))
    return [y, pooling.places_of_maxima(x, y, at, column_major=bool(storage_order)) + planes * product(at.spatial)]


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
    return pooling.average_pool(x, at, bool(count_include_pad), count_overhang=not ceil_mode and site.opset < 19)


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
    return pooling.lp_pool(x, at, p)


@imports("MaxUnpool", since=9)
def max_unpool(
    x: Value, indices: Value, output_shape: Sizes = (), *, kernel_shape: Ints, pads: Ints = (), strides: Ints = ()
) -> Value:
    at = Geometry(x.dims[2:], kernel_shape, pads=pads, strides=strides)
    axes = zip(at.spatial, at.strides, at.window, at.before, at.after, strict=True)
    spatial = [(size - 1) * stride + taps - before - after for size, stride, taps, before, after in axes]
    dims = output_shape or (*x.dims[:2], *spatial)
    return apply(Scatter(from_end=False), x.like(0).broadcast(product(dims)), x, indices).reshape(*dims)
