"""Instance and group norms, and other sums over pixels, of images whose channels come last.

The statistics are taken for each channel and block of pixels, so that threads share them and memory is read once. Then
those of the blocks are combined. No step needs the channels of a group in another layout.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from fusile.builder.value import Value
from fusile.ir.dims import Size, maximum, product, typical
from fusile.ir.dtypes import FLOAT32
from fusile.ir.module import Instruction, Module, ancestors
from fusile.ir.shape import Dims
from fusile.ops.pointwise import Copy, Fill, Layout, Mul, Pointwise, Sub
from fusile.ops.reduce import ReduceSum
from fusile.ops.views import Reshape
from fusile.passes.rewriting import rewrite, rule
from fusile.passes.simplify import simplify

_BLOCK_PIXELS = 512  # few enough to stay in cache for the deviations, and enough that combining blocks costs little
_FEWEST_BLOCKS = 4  # that pay for a further kernel, where no groups call for one


class _Moments(NamedTuple):
    """[batch, channel, block, 1, ...]"""

    sums: Value
    squares: Value  # of the deviations from the block's own mean
    pixels: Size  # in a block


def split_norms(module: Module) -> None:
    moments, changed = cache(partial(_take_moments, module)), False
    for at in module:
        if at.module and isinstance(at.op, ReduceSum) and (total := _from_blocks(at, moments)):
            module.substitute(at, total.instruction)
            changed = True
    if changed:
        module.remove_unread()
        rewrite(module, [_ungroup, _drop_idle_layout])
        simplify(module)


def _has_channels_last(x: Instruction) -> bool:
    if x.shape.rank < 3 or not isinstance(x.dims[1], int):
        return False
    return x.dims[1] > 1 and x.shape.strides[1] == 1 and typical(product(x.dims[2:])) > 1


def _grouped_images(y: Instruction) -> Instruction | None:
    """The images that `y` shows as [batch, group, ...]."""
    if not isinstance(y.op, Reshape) or y.shape.rank < 3 or not _has_channels_last(x := y.inputs[0]):
        return None
    grouped = isinstance(groups := y.dims[1], int) and 0 < groups <= typical(x.dims[1]) and x.dims[1] % groups == 0
    return x if grouped and y.dims[0] == x.dims[0] else None


def _in_blocks(x: Instruction) -> Dims:
    """[batch, channel, block, ...]. Where the height is open, a block is one line."""
    batch, channels, height, *others = x.dims
    if not isinstance(height, int):
        return (batch, channels, height, *others) if others else (batch, channels, 1, height)
    most = min(max(typical(product(x.dims[2:])) // _BLOCK_PIXELS, 1), height)
    blocks = next(count for count in range(most, 0, -1) if height % count == 0)
    return batch, channels, blocks, height // blocks, *others


def _take_moments(module: Module, x: Instruction) -> _Moments:
    """Both stand right after `x`, where `fuse` can make one kernel of them."""
    blocks = Value(x).reshape(*_in_blocks(x))
    pixels, count = range(3, blocks.rank), product(blocks.dims[3:])
    deviations = blocks - (sums := blocks.sum(*pixels)) / maximum(count, 1)
    squares = (deviations * deviations).sum(*pixels)
    module.insert(squares.instruction, before=module.after(x), origins=next(iter(x.readers)).origins)
    return _Moments(sums, squares, count)


def _deviation(square: Instruction, total: Instruction) -> tuple[Instruction, Instruction | None]:
    """For the square of `y - centre`, where the centre is the same for all terms of the total: those two."""
    match square:
        case Instruction(Mul(), [Instruction(Sub(), [y, centre]) as first, second]) if first is second:
            if centre.dims == total.dims and y.dims == square.dims:
                return y, centre
    return square, None


def _from_blocks(total: Instruction, moments_of: Callable[[Instruction], _Moments]) -> Value | None:
    """Around any centre, a block's squares are those around its own mean, plus that mean's once for each pixel."""
    [terms] = total.inputs
    if total.dtype != FLOAT32 or total.dims[:2] != terms.dims[:2] or set(total.dims[2:]) != {1}:
        return None
    y, centre = _deviation(terms, total)
    x = _grouped_images(y) or y
    if x.dims[1] == y.dims[1] and (not _has_channels_last(x) or typical(_in_blocks(x)[2]) < _FEWEST_BLOCKS):
        return None
    sums, squares, count = moments_of(x)
    by_group = (*y.dims[:2], x.dims[1] // y.dims[1], sums.dims[2])
    parts = sums.reshape(*by_group)
    if centre:
        shifts = parts / maximum(count, 1) - Value(centre).reshape(*y.dims[:2], 1, 1)
        parts = squares.reshape(*by_group) + shifts * shifts * count
    return parts.sum(2, 3).reshape(*total.dims)


@rule(Reshape)
def _ungroup(at: Instruction) -> Instruction | None:
    """Pointwise steps between grouping and its undoing run on the channels as they lie."""
    [last] = at.inputs
    steps = ancestors(last, stop=lambda x: not isinstance(x.op, Pointwise) or x.dims != last.dims)
    operands = [x for x in dict.fromkeys(x for step in steps for x in step.inputs) if x not in steps]
    full = [x for x in operands if x.dims == last.dims]
    if len(full) != 1 or not (images := _grouped_images(full[0])) or images.dims[:2] != at.dims[:2]:
        return None
    if any(isinstance(step.op, Copy | Fill) or not step.readers.keys() <= {at, *steps} for step in steps):
        return None
    new = {x: at.op(images) if x in full else _for_each_channel(x, last.dims, at.dims) for x in operands}
    for step in steps:
        inputs = [found for x in step.inputs if (found := new[x])]
        new[step] = step.reading(*inputs) if len(inputs) == len(step.inputs) else None
    return new[last]


def _for_each_channel(x: Instruction, grouped: Dims, plain: Dims) -> Instruction | None:
    """If `x` is the same for all pixels."""
    if x.shape.elements == 1:
        return Reshape(())(x)
    dims, members = (1,) * (len(grouped) - len(x.dims)) + x.dims, plain[1] // grouped[1]
    varying = 3 if grouped[2] == members else 2
    if set(dims[varying:]) - {1}:
        return None
    spread = Value(x).reshape(*dims[:2], product(dims[2:])).broadcast(dims[0], grouped[1], members)
    return spread.reshape(dims[0], plain[1], *[1] * len(plain[2:])).instruction


@rule(Layout)
def _drop_idle_layout(at: Instruction) -> Instruction | None:
    return at.inputs[0] if at.inputs[0].shape.same_layout(at.shape) else None
