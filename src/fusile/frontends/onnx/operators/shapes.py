"""Operators that rearrange axes."""

from functools import partial

from fusile.builder import shapes
from fusile.builder.value import Value
from fusile.frontends.onnx.registry import Ints, Sizes, imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dims import Size, at_most, exact_quotient, maximum, minimum, product
from fusile.ir.guards import Guard

imports("DepthToSpace")(shapes.depth_to_space)
imports("SpaceToDepth")(shapes.space_to_depth)


@imports("Identity")
def identity(x: Value) -> Value:
    return x


@imports("Reshape")
def reshape(site: Site, x: Value, shape: Sizes, *, allowzero: int = 0) -> Value:
    dims = [_unless_negative(site, size) for size in shape]
    if not allowzero:
        dims[: x.rank] = map(partial(_unless_zero, site), dims, x.dims)
    if -1 in dims and 0 in dims and 0 in x.dims:  # any size would fit; this is the one that symbols would give
        dims[dims.index(-1)] = product(filter(None, x.dims)) // -product(filter(None, dims))
    shapes.assume_lengths(site, [dim for dim in dims if dim != -1])
    return x.reshape(*dims)


def _unless_negative(site: Site, wanted: Size) -> Size:
    """A formula that is always negative can only mean -1."""
    if isinstance(wanted, int) or not at_most(wanted, -1):
        return wanted
    site.assume(Guard(wanted, "==", -1, "a size cannot be {}"))
    return -1


def _unless_zero(site: Site, wanted: Size, present: Size) -> Size:
    """A zero stands for the `present` size, even one that has been computed."""
    if isinstance(wanted, int):
        return wanted or present
    if exact_quotient(present, wanted) is not None or site.guess(Guard(1, "<=", wanted)):
        return wanted
    return wanted + present * (1 - minimum(maximum(wanted, -wanted), 1))


@imports("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.rank else x.axis(axis)
    return x.reshape(product(x.dims[:axis]), product(x.dims[axis:]))


@imports("Squeeze")
def squeeze(site: Site, x: Value, axes: Ints = ()) -> Value:
    return shapes.squeeze(site, x, axes)


@imports("Unsqueeze")
def unsqueeze(x: Value, axes: Ints) -> Value:
    return x.unsqueeze(*axes)


@imports("Transpose")
def transpose(x: Value, *, perm: Ints | None = None) -> Value:
    return x.transpose(*(reversed(range(x.rank)) if perm is None else perm))


@imports("Expand")
def expand(site: Site, x: Value, shape: Sizes) -> Value:
    return shapes.expand(site, x, shape)


@imports("Tile", since=6)
def tile(site: Site, x: Value, repeats: Sizes) -> Value:
    return shapes.tile(site, x, repeats)
