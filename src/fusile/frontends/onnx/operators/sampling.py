"""Operators that read images at places which a tensor gives."""

from fusile.builder import sampling
from fusile.builder.value import Value, apply
from fusile.builder.windows import Geometry
from fusile.errors import FusileError
from fusile.frontends.onnx.registry import Ints, Sizes, imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dtypes import INT64
from fusile.ops.roi import MaxRoiPool, RoiAlign


@imports("GridSample", since=16)
def grid_sample(
    site: Site, x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    mode = mode.removeprefix("bi")  # as opset 16 spells them
    return sampling.grid_sample(site, x, grid, align_corners=align_corners, mode=mode, padding_mode=padding_mode)


@imports("AffineGrid", since=20)
def affine_grid(site: Site, theta: Value, size: Sizes, *, align_corners: int = 0) -> Value:
    return sampling.affine_grid(site, theta, size, align_corners=align_corners)


@imports("DeformConv", since=19)
def deformable_convolution(
    site: Site,
    x: Value,
    weights: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    at = Geometry(x.dims[2:], weights.dims[2:], "NOTSET", pads, strides, dilations)
    return sampling.deformable_convolution(site, x, weights, offset, bias, mask, at, group, offset_group)


@imports("RoiAlign", since=10)
def roi_align(
    site: Site,
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
) -> Value:
    if mode not in ("avg", "max") or coordinate_transformation_mode not in ("half_pixel", "output_half_pixel"):
        raise FusileError(f"there is no mode {mode!r} with the coordinates {coordinate_transformation_mode!r}")
    half_pixel = site.opset >= 16 and coordinate_transformation_mode == "half_pixel"
    op = RoiAlign((output_height, output_width), spatial_scale, sampling_ratio, half_pixel, largest=mode == "max")
    return apply(op, x, rois, batch_indices)


@imports("MaxRoiPool")
def max_roi_pool(x: Value, rois: Value, *, pooled_shape: Ints, spatial_scale: float = 1) -> Value:
    images = rois.slice(1, 0, 1).squeeze(1).astype(INT64)
    return apply(MaxRoiPool(pooled_shape, spatial_scale), x, rois.slice(1, 1, rois.dims[1]), images)
