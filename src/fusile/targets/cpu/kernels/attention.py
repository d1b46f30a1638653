"""The attention kernel: the kernels of its three stages, one after another on a strip of rows that stays in cache."""

from math import lcm

from fusile.ir.dims import ceil_divide, maximum, minimum
from fusile.ir.dtypes import FLOAT32
from fusile.targets.cpu.codegen.kernel import Kernel
from fusile.targets.cpu.codegen.tensor import Tensor
from fusile.targets.cpu.kernels.fused import write_any
from fusile.targets.cpu.kernels.registry import kernel
from fusile.targets.cpu.kernels.strips import Strip
from fusile.targets.cpu.ops.staged import StripAttention
from fusile.targets.cpu.ops.stages import product_in

_MOST_ROWS = 216
_SCORES_SHARE = 0.5  # of the second-level cache


@kernel(StripAttention)
def attention(k: Kernel, op: StripAttention, result: Tensor, *operands: Tensor) -> None:
    tensors = dict(zip(op.body.parameters.values(), operands, strict=True))
    first, middle, last = op.stages
    scoring = product_in(first)
    assert scoring
    *stack, rows, keys = first.dims
    heads = [*[1] * (len(stack) - 1), scoring.op.repeat][: len(stack)]  # that one task takes

    tile = scoring.op.tile[0]
    row_bytes = maximum(keys * scoring.op.repeat * first.dtype.itemsize, 1)
    fitting = int(_SCORES_SHARE * k.isa.second_cache) // row_bytes // tile * tile
    strips = ceil_divide(rows, minimum(maximum(fitting, 4 * tile), _MOST_ROWS))
    height = ceil_divide(rows, maximum(strips, 1))
    room = lcm(scoring.op.tile[1], 2) * k.isa.lanes(FLOAT32)  # for whole tiles of scores, and a chain's two vectors
    scores = k.roomy_scratch(first.dtype, room, *heads, height, keys)
    weights = scores if middle.dtype == first.dtype else k.roomy_scratch(middle.dtype, room, *heads, height, keys)
    groups = [size // taken for size, taken in zip(stack, heads, strict=True)]
    with k.parallel([*groups, strips], height * keys * 16) as (*group, strip):
        # The last strip overlaps the one before, so that all have one height and one set of kernels.
        top = (strip * height).at_most(rows - height)
        part = Strip([*(at * taken for at, taken in zip(group, heads, strict=True)), top], [*heads, height], group)
        kept = {first: scores, middle: weights, last: part.of(result)}
        for stage, target in kept.items():
            given = (kept[x] if x in kept else part.operand(stage, x, tensors[x]) for x in stage.inputs)
            write_any(k, stage.op, target, *given)
