"""The kernel for attention: a block of queries meets the keys a block at a time, and no score is stored."""

import math
from collections.abc import Sequence

from fusile.ir.dims import static
from fusile.ir.dtypes import FLOAT32, finite_range
from fusile.ir.lazy import cached_property
from fusile.ir.module import Instruction
from fusile.ir.shape import Shape
from fusile.targets.gpu.codegen.kernel import Kernel
from fusile.targets.gpu.codegen.tensor import Span, Tensor, Walk, block, extent, tiles
from fusile.targets.gpu.codegen.value import Index, constant
from fusile.targets.gpu.kernels.epilogue import Chain, Epilogue
from fusile.targets.gpu.kernels.pointwise import is_smooth, maximum, quick_exp
from fusile.targets.gpu.kernels.products import Stack, as_right, stacked
from fusile.targets.gpu.kernels.registry import Sizer, Writer, kernel
from fusile.targets.gpu.ops.online_attention import Attention
from fusile.targets.gpu.planning.plans import Plan, attention_plans, dot_length


@kernel(Attention)
class OnlineSoftmax(Writer):
    """The sums so far are kept relative to the highest score so far, and rescaled whenever that rises."""

    op: Attention

    @cached_property
    def scoring(self) -> Instruction:
        assert self.op.scores.anchor
        return self.op.scores.anchor

    @cached_property
    def factors(self) -> tuple[Shape, Shape, Shape]:
        """The queries, the keys as columns, and the values."""
        values, *others = self.operands
        shapes = dict(zip(self.op.scores.body.parameters.values(), others, strict=True))
        return shapes[self.scoring.inputs[0]], shapes[self.scoring.inputs[1]], values

    @cached_property
    def stack(self) -> Stack:
        return stacked(self.result.dims, self.op.repeat, self.factors[1:])

    def plans(self, size: Sizer) -> Sequence[Plan]:
        queries, keys, values = self.factors
        counts = map(size, (extent(self.stack.own), extent(self.stack.rows), keys.dims[-1]))
        head = max(static(queries.dims[-1]), static(values.dims[-1]))
        return attention_plans(*counts, head, values.dtype, self.arch)

    def write(self, k: Kernel, plan: Plan, result: Epilogue, values: Tensor, *others: Tensor) -> None:
        dims, last, dtype, body = self.result.dims, self.result.rank - 1, values.shape.dtype, self.op.scores.body
        tensors = dict(zip(body.parameters.values(), others, strict=True))
        score_chain = Chain(k, self.scoring, body.results[0], tensors, quick=dtype != FLOAT32 and is_smooth(body))
        operands = (*(tensors[x] for x in self.scoring.inputs), values)
        queries, keys, values = (x.viewed(as_right(x.shape, dims)) for x in operands)
        depth, key_count, width = static(queries.shape.dims[-1]), keys.shape.dims[-1], static(dims[-1])
        deep, wide = dot_length(depth), dot_length(width)

        matrix, row = k.programs(extent(self.stack.own), tiles(self.stack.rows, plan.rows))
        stack, rows = Span(self.stack.own, matrix), block(k, self.stack.rows, row, plan.rows, 0)
        across, down = block(k, [Walk(last, depth)], 0, deep, 1), block(k, [Walk(last - 1, depth)], 0, deep, 0)
        columns = block(k, [Walk(last, width)], 0, wide, 1)
        query = queries.at(stack, rows).summed_along(across).load_raw().spread(plan.rows, deep)
        keys = keys.at(stack.along(self.stack.right)).summed_along(down).settled()
        values = values.at(stack.along(self.stack.right), columns).settled()
        zero = constant(0, FLOAT32)
        peak = k.variable(constant(finite_range(FLOAT32)[0], FLOAT32).spread(plan.rows, 1), "peak")
        total = k.variable(zero.spread(plan.rows, 1), "total")
        mixed = k.variable(zero.spread(plan.rows, wide), "mixed")

        def some_keys(step: Index, axis: int) -> Span:
            return block(k, [Walk(last - 1 + axis, key_count)], step, plan.columns, axis)

        with k.loop(0, k.index(tiles([Walk(last, key_count)], plan.columns))) as step:
            along, beside = some_keys(step, 1), some_keys(step, 0)
            key = keys.at(along).load_raw().spread(deep, plan.columns)
            value = values.summed_along(beside).load_raw().spread(plan.columns, wide)
            scores = score_chain.at(stack, rows, along)(
                k.multiply_add(query, key, zero.spread(plan.rows, plan.columns))
            )
            scores = k.let(along.inside.select(scores, -math.inf) if along.inside else scores, "scores")
            higher = k.let(peak.value.call("tl.maximum", scores.call("tl.max", axis=1, keep_dims=True)), "peak")
            powers, fading = (k.let(quick_exp(x - higher)) for x in (scores, peak.value))
            total.value = total.value * fading + powers.call("tl.sum", axis=1, keep_dims=True)
            mixed.value = k.multiply_add(k.narrowed(powers, dtype), value, mixed.value * fading)
            peak.value = higher
        sums = total.value
        if self.op.masked_rows == "zero":
            sums = maximum(sums, sums.like(1))
        mean = mixed.value * (1 / sums)
        if self.op.masked_rows == "any NaN is zero":
            mean = (sums > 0).select(mean, 0)
        if not isinstance(key_count, int) or not key_count:
            mean = (k.typed(k.index(key_count)) > 0).select(mean, 0)
        result.at(stack, rows, columns)(mean)
