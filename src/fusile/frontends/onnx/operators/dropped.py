"""Operators of the default domain that ONNX no longer has, and ONNX Runtime still runs."""

from fusile.builder.precision import computed_wide
from fusile.builder.value import Value, apply, constant
from fusile.errors import FusileError
from fusile.frontends.onnx.registry import Ints, import_as, imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dtypes import working_type
from fusile.ir.guards import Guard
from fusile.ops.pointwise import Tanh


@imports("Affine")
@computed_wide
def affine(x: Value, *, alpha: float = 1, beta: float = 0) -> Value:
    return alpha * x + beta


@imports("Scale")
def scale_(x: Value, *, scale: float = 1) -> Value:
    return x * scale


@imports("ScaledTanh")
@computed_wide
def scaled_tanh(x: Value, *, alpha: float = 1, beta: float = 1) -> Value:
    return alpha * apply(Tanh(), beta * x)


@imports("ParametricSoftplus")
def parametric_softplus(site: Site, x: Value, *, alpha: float = 1, beta: float = 1) -> Value:
    return (alpha * import_as(site, "Softplus", 1, beta * x.astype(working_type(x.dtype)))).astype(x.dtype)


@imports("ImageScaler")
def image_scaler(site: Site, x: Value, *, scale: float = 1, bias: tuple[float, ...] = ()) -> Value:
    _check_images(x)
    if not bias:
        return x * scale
    site.assume(Guard(len(bias), "==", x.dims[1], "it has {} biases for {} channels"))
    return x * scale + constant(bias, x.dtype).unsqueeze(1, 2)


@imports("Crop")
def crop(site: Site, x: Value, *, border: Ints, scale: Ints = ()) -> Value:
    """`scale` is the height and width that remain, in place of the lower and right borders."""
    _check_images(x)
    if len(border) != 4 or len(scale) not in (0, 2) or min(border + scale) < 0:
        raise FusileError(f"it cannot crop by the border {list(border)} and the scale {list(scale)}")
    left, top, right, bottom = border
    for axis, start, margin in (2, top, bottom), (3, left, right):
        needed = start + (scale[axis - 2] if scale else margin)
        site.assume(Guard(needed, "<=", x.dims[axis], f"it needs {{}} elements on axis {axis}, which has {{}}"))
        x = x.slice(axis, start, needed if scale else x.dims[axis] - margin)
    return x


def _check_images(x: Value) -> None:
    if x.rank != 4:
        raise FusileError(f"it takes a tensor of rank 4, not {x.shape}")


@imports("DynamicSlice")
def dynamic_slice(site: Site, x: Value, starts: Value, ends: Value, axes: Value | None = None) -> Value:
    return import_as(site, "Slice", 10, x, starts, ends, axes)


@imports("MemcpyFromHost", "MemcpyToHost")
def copy_between_devices(x: Value) -> Value:
    """ONNX Runtime leaves these in a model that it has optimized for a GPU."""
    return x
