"""Deciding in which order the axes of computed tensors lie in memory."""

from dataclasses import replace

from fusile.ir.dims import product
from fusile.ir.module import Instruction, Module
from fusile.ops.indexing import Concat
from fusile.ops.matmul import MatMul
from fusile.ops.pointwise import Layout, Pointwise
from fusile.ops.roi import RoiAlign
from fusile.ops.views import Reshape, Slice, Transpose
from fusile.ops.window import Windowed, channels_last
from fusile.passes.forget_buffers import forget_sharing
from fusile.passes.rewriting import rewrite, rule
from fusile.passes.runner import takes_module

_KEEPING_LAYOUT = Pointwise | Concat | Slice
_FARTHEST_WINDOW = 8  # instructions


def with_channels_last(x: Instruction) -> Instruction:
    return x if x.dims[1] == 1 or x.shape.strides[1] == 1 else Layout(channels_last(x.shape.rank))(x)


@rule(Windowed)
def slide_over_channels_last(at: Instruction) -> Instruction | None:
    """Channels are then the vectors of a pool, and the contiguous depth of a convolution."""
    assert isinstance(at.op, Windowed)
    if at.op.channels_last:
        return None
    return replace(at.op, channels_last=True)(with_channels_last(at.inputs[0]), *at.inputs[1:])


@rule(RoiAlign)
def sample_channels_last(at: Instruction) -> Instruction | None:
    images, *others = at.inputs
    return None if (turned := with_channels_last(images)) is images else at.op(turned, *others)


@rule(Reshape)
def produce_transposed(at: Instruction) -> Instruction | None:
    """Instead of being copied after a transpose, a tensor is written in the order that the reshape needs.

    Its fastest axis must stay the same, or the producer could no longer store whole vectors.
    """
    match at:
        case Instruction(Reshape(), [Instruction(Transpose(order), [x]) as turned]) if not at.viewed:
            fusible = isinstance(x.op, MatMul | Pointwise) and len(x.readers) == len(turned.readers) == 1
            if fusible and order[-1] == x.shape.order[-1] and not isinstance(x.op, Layout):
                return at.op(turned.reading(Layout(order)(x)))
    return None


@rule(Reshape)
def copy_channels_last(at: Instruction) -> Instruction | None:
    """A reshape that needs a copy, as a resize or a shuffle does, gets one that suits the windows after it."""
    if at.viewed or at.shape.rank < 3 or at.dims[1] == 1 or not _feeds_windows(at):
        return None
    [x] = at.inputs
    heads = [product(x.dims[:axis]) for axis in range(x.shape.rank + 1)]
    if at.dims[0] not in heads or at.dims[0] * at.dims[1] not in heads:
        return None
    first, end = heads.index(at.dims[0]), heads.index(at.dims[0] * at.dims[1])
    better = at.op(Layout((*range(first), *range(end, x.shape.rank), *range(first, end)))(x))
    return better if better.viewed else None


def _feeds_windows(at: Instruction) -> bool:
    frontier = {at}
    for _ in range(_FARTHEST_WINDOW):
        if any(isinstance(reader.op, Windowed) and reader.inputs[0] is x for x in frontier for reader in x.readers):
            return True
        frontier = {reader for x in frontier for reader in x.readers if isinstance(reader.op, _KEEPING_LAYOUT)}
    return False


@takes_module
def choose_layouts(module: Module) -> None:
    """States each choice as a `layout` copy, which `fuse` then merges into the producer."""
    forget_sharing(module)
    rewrite(module, [slide_over_channels_last, sample_channels_last, produce_transposed, copy_channels_last])
