"""Giving a convolution's input enough channels for its pixels to be fetched whole."""

import numpy as np

from fusile.ir.builtins import Literal
from fusile.ir.module import Instruction, Module
from fusile.ops.indexing import Concat
from fusile.ops.views import Broadcast
from fusile.ops.window import Convolution
from fusile.passes.rewriting import rewrite, rule

_LEAST_COPY = 4  # bytes that a thread can fetch without waiting for them
_MULTIPLE = 4


@rule(Convolution)
def _pad(at: Instruction) -> Instruction | None:
    """An image's three channels, in 16 bits each, would be fetched one at a time."""
    assert isinstance(at.op, Convolution)
    x, weights, *others = at.inputs
    channels = weights.dims[1]
    if at.op.groups != 1 or not isinstance(weights.op, Literal) or channels == 1:
        return None
    if not isinstance(channels, int) or channels * x.dtype.itemsize % _LEAST_COPY == 0:
        return None
    more = -channels % _MULTIPLE
    zeros = Broadcast(x.shape.resized(1, more).dims)(Literal(np.zeros((), x.dtype))())
    wider = np.pad(weights.op.data, [(0, more * (axis == 1)) for axis in range(x.shape.rank)])
    return at.op(Concat(1)(x, zeros), Literal(wider)(), *others)


def pad_channels(module: Module) -> None:
    rewrite(module, [_pad])
