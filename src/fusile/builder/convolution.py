"""Convolution, and the adding up of blocks into an image."""

from fusile.builder.context import Context
from fusile.builder.normalization import per_channel
from fusile.builder.value import Value, apply, iota, where
from fusile.builder.windows import Geometry
from fusile.errors import FusileError
from fusile.ir.dims import product
from fusile.ir.dtypes import BOOL
from fusile.ir.guards import Guard
from fusile.ops.window import Convolution


def convolution(x: Value, weights: Value, bias: Value | None, at: Geometry, groups: int = 1) -> Value:
    y = apply(Convolution(strides=at.strides, dilations=at.dilations, pads=at.pads, groups=groups), x, weights)
    return y if bias is None else y + per_channel(bias, y)


def columns_to_image(context: Context, x: Value, at: Geometry) -> Value:
    """Axis by axis, each pixel gathers and adds the entries of the blocks that cover it."""
    rank = len(at.spatial)
    if x.rank != 3:
        raise FusileError(f"it takes [batch, channels * block, blocks], not {x.shape}")
    context.assume(Guard(x.dims[2], "==", product(at.positions), "it has {} blocks, but the image takes {}"))
    y = x.reshape(x.dims[0], x.dims[1] // product(at.window), *at.window, *at.positions)
    y = y.transpose(0, 1, *(2 + side * rank + axis for axis in range(rank) for side in (0, 1)))
    y = y.reshape(*y.dims[:2], *(taps * count for taps, count in zip(at.window, at.positions, strict=True)))
    for axis, count in enumerate(at.positions):
        tap = iota(at.window[axis]).unsqueeze(1)
        start = iota(at.spatial[axis]) + at.before[axis] - tap * at.dilations[axis]
        block = (start / at.strides[axis]).at_least(0).at_most(count - 1)
        covers = (block * at.strides[axis]).equals(start).reshape(*start.dims, *[1] * (rank - 1 - axis))
        entries = where(covers, y.gather(tap * count + block, 2 + axis), 0)
        y = (entries.max(2 + axis) if x.dtype == BOOL else entries.sum(2 + axis)).squeeze(2 + axis)
    return y
