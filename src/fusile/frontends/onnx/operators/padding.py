"""Operators that extend or crop the ends of axes."""

from fusile.builder import padding
from fusile.builder.value import Value
from fusile.errors import FusileError
from fusile.frontends.onnx.registry import Ints, Sizes, imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dims import maximum
from fusile.ir.op import normalize_axes


@imports("Pad", since=11)
def pad(
    site: Site, x: Value, pads: Sizes, value: Value | None = None, axes: Ints | None = None, *, mode: str = "constant"
) -> Value:
    axes = tuple(range(x.rank)) if axes is None else normalize_axes(axes, x.rank)
    if len(pads) != 2 * len(axes):
        raise FusileError(f"{len(axes)} axes need {2 * len(axes)} pads, not {len(pads)}")
    amounts = {axis: (pads[at], pads[len(axes) + at]) for at, axis in enumerate(axes)}
    return padding.pad(site, x, amounts, mode, value.reshape() if value and value.shape.elements != 0 else None)


@imports("Pad", since=2)
def pad_by_attributes(site: Site, x: Value, *, pads: Ints, value: float = 0.0, mode: str = "constant") -> Value:
    return pad(site, x, pads, x.like(value), mode=mode)


@imports("CenterCropPad")
def center_crop_pad(x: Value, shape: Sizes, *, axes: Ints | None = None) -> Value:
    """Where the difference is odd, the far end gains or loses the extra element."""
    axes = tuple(range(x.rank)) if axes is None else normalize_axes(axes, x.rank)
    if len(shape) != len(axes):
        raise FusileError(f"{len(axes)} axes need as many sizes, not {len(shape)}")
    for axis, wanted in zip(axes, shape, strict=True):
        growth = wanted - x.dims[axis]
        before = maximum(growth, 0) // 2 - maximum(-growth, 0) // 2
        x = padding.pad_axis(x, axis, before, growth - before)
    return x
