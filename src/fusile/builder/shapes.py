"""Rearranging axes, with sizes that may be computed."""

from collections.abc import Iterable, Sequence
from itertools import chain

from fusile.builder.context import Context
from fusile.builder.value import Value, apply, from_sizes, iota, where
from fusile.errors import FusileError
from fusile.ir.dims import Size, ceil_divide, maximum, product
from fusile.ir.dtypes import FLOAT64, INT64, is_integer
from fusile.ir.guards import Guard
from fusile.ir.shape import Dims, broadcast_dims, broadcast_guards
from fusile.ops.pointwise import Ceil


def assume_lengths(context: Context, sizes: Iterable[Size]) -> None:
    for size in sizes:
        context.assume(Guard(0, "<=", size, "a size cannot be {1}"))


def squeeze(context: Context, x: Value, axes: Sequence[int] = ()) -> Value:
    """Without axes, all of size 1 go."""
    axes = tuple({x.axis(axis) for axis in axes} or (axis for axis, dim in enumerate(x.dims) if _is_one(context, dim)))
    for axis in axes:
        context.assume(Guard(x.dims[x.axis(axis)], "==", 1, f"axis {axis} has size {{}}, not {{}}"))
    return x.squeeze(*axes)


def _is_one(context: Context, size: Size) -> bool:
    return not context.guess(Guard(2, "<=", size)) and bool(context.constant(from_sizes(size).equals(1)))


def expand(context: Context, x: Value, shape: Dims) -> Value:
    assume_lengths(context, shape)
    dims = broadcast_dims(shape, x.dims)
    for guard in broadcast_guards(dims, shape):
        context.assume(guard)
    return x.broadcast(*dims)


def tile(context: Context, x: Value, repeats: Dims) -> Value:
    if len(repeats) != x.rank:
        raise FusileError(f"a tensor of rank {x.rank} needs as many repeats, not {len(repeats)}")
    assume_lengths(context, repeats)
    pairs = list(zip(repeats, x.dims, strict=True))
    copies = x.unsqueeze(*range(0, 2 * x.rank, 2)).broadcast(*chain.from_iterable(pairs))
    return copies.reshape(*map(product, pairs))


def _block_count(context: Context, x: Value, axis: int, block: int) -> Size:
    count = x.dims[axis] // block
    context.assume(
        Guard(x.dims[axis], "==", count * block, f"axis {axis} has size {{}}, which {block} does not divide")
    )
    return count


def _check_blocks(x: Value, blocksize: int, mode: str) -> None:
    if x.rank != 4:
        raise FusileError(f"it takes a tensor of rank 4, not {x.shape}")
    if blocksize < 1 or mode not in ("DCR", "CRD"):
        raise FusileError(f"it needs a positive blocksize and the mode DCR or CRD, not {blocksize} and {mode!r}")


def depth_to_space(context: Context, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    _check_blocks(x, blocksize, mode)
    (batch, _, height, width), channels = x.dims, _block_count(context, x, 1, blocksize**2)
    if mode == "DCR":
        blocks = x.reshape(batch, blocksize, blocksize, channels, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, channels, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, channels, height * blocksize, width * blocksize)


def space_to_depth(context: Context, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    _check_blocks(x, blocksize, mode)
    batch, channels = x.dims[:2]
    height, width = (_block_count(context, x, axis, blocksize) for axis in (2, 3))
    blocks = x.reshape(batch, channels, height, blocksize, width, blocksize)
    blocks = blocks.transpose(0, 3, 5, 1, 2, 4) if mode == "DCR" else blocks.transpose(0, 1, 3, 5, 2, 4)
    return blocks.reshape(batch, channels * blocksize**2, height, width)


def arange(context: Context, start: Value, limit: Value, delta: Value) -> Value:
    """From three scalars of one type."""
    if delta.data is not None and not delta.data.all():
        raise FusileError("its step cannot be 0")
    return iota(_range_length(context, start, limit, delta)).astype(start.dtype) * delta + start


def _range_length(context: Context, start: Value, limit: Value, delta: Value) -> Size:
    if start.sizes is not None and limit.sizes is not None and delta.data is not None:
        step, distance = int(delta.data), limit.sizes.item() - start.sizes.item()
        return maximum(0, ceil_divide(distance if step > 0 else -distance, abs(step)))
    if is_integer(start.dtype):
        start, limit, delta = (x.astype(INT64) for x in (start, limit, delta))  # the span may not fit their type
        count = (where(delta < 0, start - limit, limit - start) + abs(delta) - 1) / abs(delta)
    else:
        count = apply(Ceil(), (limit - start).astype(FLOAT64) / delta.astype(FLOAT64))
    return context.sizes(count.at_least(0).astype(INT64))[0]
