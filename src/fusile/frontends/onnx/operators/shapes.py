"""Operators that rearrange axes."""

from collections.abc import Iterable
from functools import partial
from itertools import chain

from fusile.builder.value import Value, from_sizes
from fusile.errors import FusileError
from fusile.frontends.onnx.registry import Ints, Sizes, imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dims import Size, exact_quotient, maximum, minimum, product
from fusile.ir.guards import Guard
from fusile.ir.shape import broadcast_dims, broadcast_guards


@imports("Identity")
def identity(x: Value) -> Value:
    return x


@imports("Reshape")
def reshape(site: Site, x: Value, shape: Sizes, *, allowzero: int = 0) -> Value:
    dims = list(shape)
    if not allowzero:
        dims[: x.rank] = map(partial(_unless_zero, site), shape, x.dims)
    if -1 in dims and 0 in dims and 0 in x.dims:  # any size would fit; this is the one that symbols would give
        dims[dims.index(-1)] = product(filter(None, x.dims)) // -product(filter(None, dims))
    _assume_lengths(site, [dim for dim in dims if dim != -1])
    return x.reshape(*dims)


def _unless_zero(site: Site, wanted: Size, present: Size) -> Size:
    """A zero stands for the `present` size, even one that has been computed."""
    if isinstance(wanted, int):
        return wanted or present
    if exact_quotient(present, wanted) is not None or site.guess(Guard(1, "<=", wanted)):
        return wanted
    return wanted + present * (1 - minimum(maximum(wanted, -wanted), 1))


def _assume_lengths(site: Site, sizes: Iterable[Size]) -> None:
    for size in sizes:
        site.assume(Guard(0, "<=", size, "a size cannot be {1}"))


@imports("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.rank else x.axis(axis)
    return x.reshape(product(x.dims[:axis]), product(x.dims[axis:]))


@imports("Squeeze")
def squeeze(site: Site, x: Value, axes: Ints = ()) -> Value:
    """Empty axes are as good as none, as in ONNX Runtime."""
    axes = tuple({x.axis(axis) for axis in axes} or (axis for axis, dim in enumerate(x.dims) if _is_one(site, dim)))
    for axis in axes:
        site.assume(Guard(x.dims[x.axis(axis)], "==", 1, f"axis {axis} has size {{}}, not {{}}"))
    return x.squeeze(*axes)


def _is_one(site: Site, size: Size) -> bool:
    return not site.guess(Guard(2, "<=", size)) and bool(site.constant(from_sizes(size).equals(1)))


@imports("Unsqueeze")
def unsqueeze(x: Value, axes: Ints) -> Value:
    return x.unsqueeze(*axes)


@imports("Transpose")
def transpose(x: Value, *, perm: Ints | None = None) -> Value:
    return x.transpose(*(reversed(range(x.rank)) if perm is None else perm))


@imports("Expand")
def expand(site: Site, x: Value, shape: Sizes) -> Value:
    _assume_lengths(site, shape)
    dims = broadcast_dims(shape, x.dims)
    for guard in broadcast_guards(dims, shape):
        site.assume(guard)
    return x.broadcast(*dims)


@imports("Tile", since=6)
def tile(site: Site, x: Value, repeats: Sizes) -> Value:
    if len(repeats) != x.rank:
        raise FusileError(f"a tensor of rank {x.rank} needs as many repeats, not {len(repeats)}")
    _assume_lengths(site, repeats)
    pairs = list(zip(repeats, x.dims, strict=True))
    copies = x.unsqueeze(*range(0, 2 * x.rank, 2)).broadcast(*chain.from_iterable(pairs))
    return copies.reshape(*map(product, pairs))


def _block_count(site: Site, x: Value, axis: int, block: int) -> Size:
    count = x.dims[axis] // block
    site.assume(Guard(x.dims[axis], "==", count * block, f"axis {axis} has size {{}}, which {block} does not divide"))
    return count


def _check_blocks(x: Value, blocksize: int, mode: str) -> None:
    if x.rank != 4:
        raise FusileError(f"it takes a tensor of rank 4, not {x.shape}")
    if blocksize < 1 or mode not in ("DCR", "CRD"):
        raise FusileError(f"it needs a positive blocksize and the mode DCR or CRD, not {blocksize} and {mode!r}")


@imports("DepthToSpace")
def depth_to_space(site: Site, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    _check_blocks(x, blocksize, mode)
    (batch, _, height, width), channels = x.dims, _block_count(site, x, 1, blocksize**2)
    if mode == "DCR":
        blocks = x.reshape(batch, blocksize, blocksize, channels, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, channels, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, channels, height * blocksize, width * blocksize)


@imports("SpaceToDepth")
def space_to_depth(site: Site, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    _check_blocks(x, blocksize, mode)
    batch, channels = x.dims[:2]
    height, width = (_block_count(site, x, axis, blocksize) for axis in (2, 3))
    blocks = x.reshape(batch, channels, height, blocksize, width, blocksize)
    blocks = blocks.transpose(0, 3, 5, 1, 2, 4) if mode == "DCR" else blocks.transpose(0, 1, 3, 5, 2, 4)
    return blocks.reshape(batch, channels * blocksize**2, height, width)
