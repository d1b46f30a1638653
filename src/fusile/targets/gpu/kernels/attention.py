"""The kernel for attention: a block of queries meets the keys a block at a time, and no score is stored."""

import math
from collections.abc import Sequence

from fusile.ir.dims import static
from fusile.ir.dtypes import FLOAT32, finite_range
from fusile.ir.lazy import cached_property
from fusile.ir.module import Instruction
from fusile.ir.shape import Shape
from fusile.targets.common.online_attention import Attention
from fusile.targets.gpu.codegen.kernel import Kernel
from fusile.targets.gpu.codegen.tensor import Span, Tensor, Walk, block, extent, tiles
from fusile.targets.gpu.codegen.value import Index, Value, constant
from fusile.targets.gpu.kernels.epilogue import Chain, Epilogue
from fusile.targets.gpu.kernels.pointwise import is_smooth, maximum, quick_exp
from fusile.targets.gpu.kernels.products import Stack, as_right, stacked
from fusile.targets.gpu.kernels.registry import Writer, kernel
from fusile.targets.gpu.planning.plans import Plan, attention_plans, dot_length


@kernel(Attention)
class OnlineSoftmax(Writer):
    """The sums so far are kept relative to the highest score so far, and rescaled whenever that rises.

    If programs share the keys, each leaves its sums, and a second phase brings those of a row to one scale.
    """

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

    @cached_property
    def paths(self) -> tuple[list[Walk], list[Walk], list[Walk]]:
        """The matrices, their rows, and the keys."""
        return self.stack.own, self.stack.rows, [Walk(self.result.rank - 1, self.factors[1].dims[-1])]

    def plans(self, stack: int, rows: int, keys: int) -> Sequence[Plan]:
        queries, _, values = self.factors
        head = max(static(queries.dims[-1]), static(values.dims[-1]))
        return attention_plans(stack, rows, keys, head, values.dtype, self.arch)

    def write(self, k: Kernel, plan: Plan, result: Epilogue, values: Tensor, *others: Tensor) -> None:
        dims, last, dtype, body = self.result.dims, self.result.rank - 1, values.shape.dtype, self.op.scores.body
        tensors = dict(zip(body.parameters.values(), others, strict=True))
        score_chain = Chain(k, self.scoring, body.results[0], tensors, quick=dtype != FLOAT32 and is_smooth(body))
        operands = (*(tensors[x] for x in self.scoring.inputs), values)
        queries, keys, values = (x.viewed(as_right(x.shape, dims)) for x in operands)
        depth, key_count, width = static(queries.shape.dims[-1]), keys.shape.dims[-1], static(dims[-1])
        deep, wide = min(dot_length(depth), plan.depth), dot_length(width)

        matrix, row, split = k.programs(extent(self.stack.own), tiles(self.stack.rows, plan.rows), plan.splits)
        stack, rows = Span(self.stack.own, matrix), block(k, self.stack.rows, row, plan.rows, 0)
        columns = block(k, [Walk(last, width)], 0, wide, 1)
        queries, keys = queries.at(stack, rows).settled(), keys.at(stack.along(self.stack.right)).settled()
        values = values.at(stack.along(self.stack.right), columns).settled()

        def query_at(piece: Index) -> Value:
            across = block(k, [Walk(last, depth)], piece, deep, 1)
            return queries.summed_along(across).load_raw().spread(plan.rows, deep)

        whole_query = query_at(0) if deep >= depth else None
        zero = constant(0, FLOAT32)
        peak = k.variable(constant(finite_range(FLOAT32)[0], FLOAT32).spread(plan.rows, 1), "peak")
        total = k.variable(zero.spread(plan.rows, 1), "total")
        mixed = k.variable(zero.spread(plan.rows, wide), "mixed")

        def some_keys(step: Index, axis: int) -> Span:
            return block(k, [Walk(last - 1 + axis, key_count)], step, plan.columns, axis)

        with k.shared_loop(tiles(self.paths[2], plan.columns), plan.splits, split) as step:
            along, beside = some_keys(step, 1), some_keys(step, 0)
            value = values.summed_along(beside).load_raw().spread(plan.columns, wide)
            products = k.variable(zero.spread(plan.rows, plan.columns), "products")
            with k.loop(0, math.ceil(depth / deep)) as piece:
                down = block(k, [Walk(last - 1, depth)], piece, deep, 0)
                key = keys.summed_along(down).at(along).load_raw().spread(deep, plan.columns)
                products.value = k.multiply_add(whole_query or query_at(piece), key, products.value)
            scores = score_chain.at(stack, rows, along)(products.value)
            scores = k.let(along.inside.select(scores, -math.inf) if along.inside else scores, "scores")
            higher = k.let(peak.value.call("tl.maximum", scores.call("tl.max", axis=1, keep_dims=True)), "peak")
            powers, fading = (k.let(quick_exp(x - higher)) for x in (scores, peak.value))
            total.value = total.value.times_plus(fading, powers.call("tl.sum", axis=1, keep_dims=True))
            mixed.value = k.multiply_add(k.narrowed(powers, dtype), value, mixed.value * fading)
            peak.value = higher
        if plan.splits == 1:
            result.at(stack, rows, columns)(self._mean(k, mixed.value, total.value))
            return
        for part, left in zip((peak, total, mixed), self._left(k, plan, stack, rows, split), strict=True):
            left.store(part.value)
        self._join(k, plan, result)

    def _left(self, k: Kernel, plan: Plan, stack: Span, rows: Span, split: Index) -> list[Tensor]:
        """Where the shares leave their peaks, totals and mixed values."""
        height, wide = extent(rows.path), dot_length(static(self.result.dims[-1]))
        count = extent(stack.path) * height * plan.splits
        place = k.let(k.typed((stack.position * k.index(height) + rows.position) * plan.splits + split), "place")
        peaks, totals = (Tensor.scratch(k, f"parts{slot}", FLOAT32, count).moved(place) for slot in (1, 2))
        mixed = Tensor.scratch(k, "parts0", FLOAT32, count * wide).moved(place * wide + k.lanes(wide, 1))
        return [tensor.masked(rows.inside) for tensor in (peaks, totals, mixed)]

    def _join(self, k: Kernel, plan: Plan, result: Epilogue) -> None:
        """A program has one row of the result, and its block a row for each share."""
        matrix, row = k.programs(extent(self.stack.own), extent(self.stack.rows))
        stack, rows = Span(self.stack.own, matrix), block(k, self.stack.rows, row, 1, 0)
        peaks, totals, mixed = (left.load() for left in self._left(k, plan, stack, rows, k.lanes(plan.splits, 0)))
        fading = k.let(quick_exp(peaks - peaks.call("tl.max", axis=0, keep_dims=True)))
        mean = self._mean(k, *((x * fading).call("tl.sum", axis=0, keep_dims=True) for x in (mixed, totals)))
        width = static(self.result.dims[-1])
        result.at(stack, rows, block(k, [Walk(self.result.rank - 1, width)], 0, dot_length(width), 1))(mean)

    def _mean(self, k: Kernel, mixed: Value, total: Value) -> Value:
        total = k.let(maximum(total, total.like(1)) if self.op.masked_rows == "zero" else total)
        mean = mixed * (1 / total)
        if self.op.masked_rows == "any NaN is zero":
            mean = (total > 0).select(mean, 0)
        if not isinstance(keys := extent(self.paths[2]), int) or not keys:
            mean = (k.typed(k.index(keys)) > 0).select(mean, 0)
        return mean
