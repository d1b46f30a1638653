"""Resizing, and sampling at the points of a grid."""

from functools import partial

from fusile.builder import resizing, sampling
from fusile.builder.interpolation import LINEAR, Filter, cubic, floor
from fusile.builder.scaling import Axis, Plan, stretched
from fusile.builder.value import Value, constant, iota
from fusile.errors import FusileError
from fusile.frontends.torch.registry import imports
from fusile.frontends.torch.site import Site
from fusile.ir.dtypes import FLOAT32, is_float
from fusile.ir.shape import Dims

Factors = tuple[float, ...] | None


def _plan(site: Site, x: Value, factors: Factors) -> Plan:
    """A factor that is given counts, and not the ratio of the sizes, unless the size stays the same."""
    plan = stretched(x, dict(enumerate(site.dims[2:], 2)))
    for (at, axis), factor in zip(plan.items(), factors or (), strict=False):
        if factor != axis.whole_factor and axis.whole_factor != 1:
            plan[at] = Axis(axis.size, axis.length, constant(float(factor)))
    return plan


def _nearest(shift: float, site: Site, x: Value, lengths: Dims | None, factors: Factors) -> Value:
    """PyTorch finds the places in float32."""
    plan = _plan(site, x, factors)
    places = {
        at: floor((iota(axis.length).astype(FLOAT32) + shift) * axis.step.astype(FLOAT32)) for at, axis in plan.items()
    }
    return resizing.picked(x, plan, places, repeats=True)


def _interpolate(
    filter_: Filter, antialias: bool, site: Site, x: Value, lengths: Dims | None, align_corners: bool, factors: Factors
) -> Value:
    if not is_float(x.dtype) or (antialias and align_corners):
        raise FusileError("Fusile has it only for floats, and not with both antialias and align_corners")
    plan = _plan(site, x, None if align_corners else factors)
    positions = resizing.positions_in(plan, "align_corners" if align_corners else "half_pixel")
    return resizing.interpolated(site, x, plan, positions, filter_, antialias, exclude_outside=antialias)


imports(*(f"upsample_nearest{rank}d.vec" for rank in (1, 2, 3)))(partial(_nearest, 0))
imports(*(f"_upsample_nearest_exact{rank}d.vec" for rank in (1, 2, 3)))(partial(_nearest, 0.5))
imports("upsample_linear1d.vec", "upsample_bilinear2d.vec", "upsample_trilinear3d.vec")(
    partial(_interpolate, LINEAR, False)
)
imports("upsample_bicubic2d.vec")(partial(_interpolate, cubic(-0.75), False))
imports("_upsample_bilinear2d_aa.vec")(partial(_interpolate, LINEAR, True))
imports("_upsample_bicubic2d_aa.vec")(partial(_interpolate, cubic(-0.5), True))


@imports("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sample(site: Site, x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    return sampling.grid_sample(
        site, x, grid, align_corners=align_corners, mode=modes[mode], padding_mode=paddings[padding]
    )
