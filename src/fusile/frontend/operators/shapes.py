"""Operators that rearrange axes."""

from fusile.frontend.registry import Ints, Sizes, imports
from fusile.frontend.site import Site
from fusile.frontend.value import Value
from fusile.ir.dims import Expr, product
from fusile.ir.guards import Guard
from fusile.ir.shape import broadcast_dims, broadcast_guards


@imports("Identity")
def identity(x: Value) -> Value:
    return x


@imports("Reshape")
def reshape(site: Site, x: Value, shape: Sizes, *, allowzero: int = 0) -> Value:
    dims = list(shape)
    for axis, (wanted, present) in enumerate(zip(shape, x.dims, strict=False)):
        if not allowzero and wanted == 0:
            dims[axis] = present
        elif not allowzero and isinstance(wanted, Expr) and not wanted.symbols <= x.shape.symbols:
            site.assume(Guard(1, "<=", wanted))  # a zero would mean `present`
    return x.reshape(*dims)


@imports("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.rank else x.axis(axis)
    return x.reshape(product(x.dims[:axis]), product(x.dims[axis:]))


@imports("Squeeze")
def squeeze(site: Site, x: Value, axes: Ints | None = None) -> Value:
    if axes is None:
        axes = tuple(axis for axis, dim in enumerate(x.dims) if dim == 1)
        for dim in x.dims:
            if isinstance(dim, Expr):
                site.assume(Guard(2, "<=", dim))
    return x.squeeze(*axes)


@imports("Unsqueeze")
def unsqueeze(x: Value, axes: Ints) -> Value:
    return x.unsqueeze(*axes)


@imports("Transpose")
def transpose(x: Value, *, perm: Ints | None = None) -> Value:
    return x.transpose(*(reversed(range(x.rank)) if perm is None else perm))


@imports("Expand")
def expand(site: Site, x: Value, shape: Sizes) -> Value:
    dims = broadcast_dims(shape, x.dims)
    for guard in broadcast_guards(dims, shape):
        site.assume(guard)
    return x.broadcast(*dims)
