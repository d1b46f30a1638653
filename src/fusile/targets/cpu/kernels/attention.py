"""The attention kernel: the kernels of its three stages, one after another on a strip of rows that stays in cache."""

from collections.abc import Sequence

from fusile.ir.dims import Size, ceil_divide, maximum, minimum
from fusile.ir.module import Instruction
from fusile.targets.cpu.codegen.kernel import Kernel
from fusile.targets.cpu.codegen.tensor import Tensor
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.kernels.fused import write_any
from fusile.targets.cpu.kernels.registry import kernel
from fusile.targets.cpu.ops.packed import PackedMatMul
from fusile.targets.cpu.ops.stages import product_in
from fusile.targets.cpu.ops.strip_attention import Attention

_MOST_ROWS = 216
_SCORES_SHARE = 0.5  # of the second-level cache


@kernel(Attention)
def attention(k: Kernel, op: Attention, result: Tensor, *operands: Tensor) -> None:
    tensors = dict(zip(op.body.parameters.values(), operands, strict=True))
    first, middle, last = op.stages
    scoring = product_in(first)
    assert scoring
    *stack, rows, keys = first.dims
    heads = [*[1] * (len(stack) - 1), scoring.op.repeat][: len(stack)]  # that one task takes

    tile = scoring.op.tile[0]
    fitting = (
        int(_SCORES_SHARE * k.isa.second_cache)
        // maximum(keys * scoring.op.repeat * first.dtype.itemsize, 1)
        // tile
        * tile
    )
    strips = ceil_divide(rows, minimum(maximum(fitting, 4 * tile), _MOST_ROWS))
    height = ceil_divide(rows, maximum(strips, 1))
    room = max(scoring.op.tile[1] // 2 * 2, 2) * k.isa.lanes(first.dtype)  # for the widest vector of any stage
    scores = k.roomy_scratch(first.dtype, room, *heads, height, keys)
    weights = scores if middle.dtype == first.dtype else k.roomy_scratch(middle.dtype, room, *heads, height, keys)
    groups = [size // taken for size, taken in zip(stack, heads, strict=True)]
    with k.parallel([*groups, strips], height * keys * 16) as (*group, strip):
        # The last strip overlaps the one before, so that all have one height and one set of kernels.
        top = (strip * height).at_most(rows - height)
        starts = [*(at * taken for at, taken in zip(group, heads, strict=True)), top]

        def operand(stage: Instruction, x: Instruction) -> Tensor:
            if x not in tensors:
                return scores if x is first else weights
            if (product := product_in(stage)) and x is product.right:
                return _part(tensors[x], group, [1] * len(group), 3 if isinstance(product.op, PackedMatMul) else 2)
            return _part(tensors[x], starts, [*heads, height], 1)

        for stage, target in ((first, scores), (middle, weights), (last, _part(result, starts, [*heads, height], 1))):
            write_any(k, stage.op, target, *(operand(stage, x) for x in stage.inputs))


def _part(x: Tensor, starts: Sequence[Value], lengths: Sequence[Size], whole_axes: int) -> Tensor:
    """A slice of the axes before the last `whole_axes`, but for those that are broadcast."""
    axes = reversed(range(len(x.dims) - whole_axes))
    for axis, start, length in zip(axes, reversed(starts), reversed(lengths), strict=False):
        if x.dims[axis] != 1:
            x = x.part(axis, start, length)
    return x
