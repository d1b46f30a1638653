"""Attention with an online softmax: queries meet the keys a block at a time, and their scores stay in the first cache.

The queries are the lanes. So both products read panels that are there anyway, and a softmax needs no step across lanes.
"""

from collections.abc import Sequence

from fusile.ir.dims import ceil_divide, maximum, minimum, product, static
from fusile.ir.dtypes import FLOAT32, finite_range
from fusile.ir.module import Instruction, ancestors
from fusile.targets.common.online_attention import Attention
from fusile.targets.cpu.codegen.kernel import CACHE_LINE, FMAS_PER_ELEMENT, Kernel
from fusile.targets.cpu.codegen.mathlib import exp_up_to_zero
from fusile.targets.cpu.codegen.tensor import Lanes, Tensor
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.kernels.blocked import Split
from fusile.targets.cpu.kernels.epilogue import Epilogue
from fusile.targets.cpu.kernels.panels import copy_panel
from fusile.targets.cpu.kernels.pointwise import emit_chain
from fusile.targets.cpu.kernels.registry import kernel
from fusile.targets.cpu.microkernels.catalogue import microkernels_for
from fusile.targets.cpu.microkernels.routines import product_routine

_KEYS = 96  # in a block
_MOST_QUERIES = 256  # that share one copy of a block
_LEAST_TASKS = 8


@kernel(Attention)
def online_attention(k: Kernel, op: Attention, result: Epilogue, values: Tensor, *others: Tensor) -> None:
    _Writer(k, op, result, values, dict(zip(op.body.parameters.values(), others, strict=True))).write()


class _Writer:
    """For each panel of queries it keeps the highest scores so far, and sums that are relative to those."""

    def __init__(self, k: Kernel, op: Attention, result: Epilogue, values: Tensor, given: dict[Instruction, Tensor]):
        scoring = op.scores.anchor
        assert scoring
        self.k, self.op, self.result, self.scoring, self.values = k, op, result, scoring, values
        self.queries, self.keys = (given[x] for x in scoring.inputs)
        *self.stack, self.rows, self.width = result.result.dims
        self.depth, self.length = self.keys.dims[-2:]
        read = ancestors(op.body.results[0], stop=lambda at: at is scoring)
        self.sides = {at: given[at].broadcast_to((*self.stack, self.rows, self.length)) for at in read if at in given}
        self.micro = next(micro for micro in microkernels_for(k.isa, FLOAT32, FLOAT32) if micro.vectors == 2)
        self.lanes = lanes = self.micro.columns
        self.all = Lanes(k.index(0), lanes)
        panels, wanted = ceil_divide(self.rows, lanes), ceil_divide(_LEAST_TASKS, maximum(product(self.stack), 1))
        self.shares = Split(panels, maximum(ceil_divide(self.rows, _MOST_QUERIES), minimum(wanted, panels)))
        self.panels, self.mixed = (k.scratch(FLOAT32, self.shares.longest, n, lanes) for n in (self.depth, self.width))
        self.peaks, self.totals = (k.scratch(FLOAT32, self.shares.longest, lanes) for _ in range(2))
        self.scores = k.scratch(FLOAT32, _KEYS, lanes)

    def write(self) -> None:
        k, lanes = self.k, self.lanes
        work = self.shares.longest * lanes * maximum(self.length, 1) * (self.depth + self.width)
        with k.parallel([*self.stack, self.shares.blocks], work // FMAS_PER_ELEMENT) as (*matrix, share):
            first, last = self.shares.bounds(share)
            queries = self.queries.broadcast_to((*self.stack, self.rows, self.depth)).at(*matrix).permuted((1, 0))
            with k.loop(last - first) as panel:
                copy_panel(k, self.panels.at(panel), queries, (first + panel) * lanes, self.depth, lanes)
                self.peaks[panel, self.all] = k.constant(finite_range(FLOAT32)[0], FLOAT32)
                self.totals[panel, self.all] = k.constant(0, FLOAT32)
                with k.loop(self.width) as line:
                    self.mixed[panel, line, self.all] = k.constant(0, FLOAT32)
            with k.loop(self.length, step=_KEYS) as start:
                self._meet_keys(matrix, first, last, start, (k.index(self.length) - start).at_most(_KEYS))
            with k.loop(last - first) as panel:
                self._finish(matrix, panel, (first + panel) * lanes)

    def _serving(self, x: Tensor, matrix: Sequence[Value]) -> Tensor:
        """The keys or the values that serve a matrix of queries."""
        stack, index = list(self.stack), list(matrix)
        if self.op.repeat != 1:
            stack[-1], index[-1] = stack[-1] // self.op.repeat, index[-1] // self.op.repeat
        return x.broadcast_to((*stack, *x.dims[-2:])).at(*index)

    def _padded(self, size: int) -> int:
        return size + -size % self.micro.lanes

    def _meet_keys(self, matrix: Sequence[Value], first: Value, last: Value, start: Value, count: Value) -> None:
        """Keys and values are copied, since rows that lie far apart would evict each other."""
        k, depth = self.k, self._padded(static(self.depth))
        keys, values = k.scratch(FLOAT32, _KEYS, depth), k.scratch(FLOAT32, self.width, _KEYS)
        by_key = self._serving(self.keys, matrix).permuted((1, 0)), self._serving(self.values, matrix)
        copy_panel(k, keys, by_key[0].part(0, start, _KEYS), k.index(0), count, depth)
        copy_panel(k, values, by_key[1].permuted((1, 0)), start, self.width, count)
        coming = (k.index(self.length) - start - count).at_most(_KEYS)
        with k.loop(last - first) as panel:
            bounds = (start + count + coming * (panel + step) // (last - first) for step in (0, 1))
            self._prefetch(by_key, *bounds)
            scoring = product_routine(self.micro, depth, faded=False)
            k.invoke(scoring, count, self.depth, keys.pointer, self.panels.at(panel).pointer, self.scores.pointer)
            sides = {
                at: self._side(x.at(*matrix), (first + panel) * self.lanes, start, count)
                for at, x in self.sides.items()
            }
            self._mix(panel, values, count, self._score(sides, count))

    def _prefetch(self, matrices: Sequence[Tensor], start: Value, stop: Value) -> None:
        with self.k.loop(stop, start=start) as key:
            for x in matrices:
                for at in range(0, static(x.dims[1]) * (x.shape.strides[1] == 1), CACHE_LINE // x.dtype.itemsize):
                    x.at(key, at).pointer.prefetch()

    def _side(self, x: Tensor, top: Value, start: Value, count: Value) -> Tensor:
        """The part of a mask or a bias that goes with the scores, in their order."""
        by_key = x.permuted((1, 0)).part(0, start, _KEYS)
        if by_key.shape.strides[1] == 0:
            return by_key
        copy = self.k.scratch(x.dtype, _KEYS, self.lanes)
        copy_panel(self.k, copy, by_key, top, count, self.lanes)
        return copy

    def _score(self, sides: dict[Instruction, Tensor], count: Value) -> Value:
        """Turns the products into scores, and gives the highest."""
        k, highest = self.k, self.k.var(self.k.constant(finite_range(FLOAT32)[0], FLOAT32).splat(self.lanes))
        with k.loop(count) as key:
            index, [last] = (key, self.all), self.op.body.results
            score = emit_chain(k, last, {self.scoring: self.scores[index]}, sides, index)
            if last is not self.scoring:
                self.scores[index] = score
            highest.value = highest.value.at_least(score)
        return highest.value

    def _mix(self, panel: Value, values: Tensor, count: Value, highest: Value) -> None:
        k, own = self.k, (panel, self.all)
        peak, total = self.peaks[own].at_least(highest), k.var(highest.like(0).splat(self.lanes))
        with k.loop(count) as key:
            self.scores[key, self.all] = power = exp_up_to_zero(self.scores[key, self.all] - peak)
            total.value += power
        with k.when((~total.value.equals(0)).any()):  # keys that a mask hides from all these queries add nothing
            fading = k.scratch(FLOAT32, self.lanes)
            fading[(self.all,)] = exp_up_to_zero(self.peaks[own] - peak)
            self.peaks[own], self.totals[own] = peak, self.totals[own].multiply_add(fading[(self.all,)], total.value)
            operands = values.pointer, self.scores.pointer, self.mixed.at(panel).pointer, fading.pointer
            k.invoke(product_routine(self.micro, _KEYS, faded=True), self.width, count, *operands)

    def _finish(self, matrix: Sequence[Value], panel: Value, top: Value) -> None:
        k, width, total = self.k, self._padded(static(self.width)), self.totals[panel, self.all]
        total = total.at_least(1) if self.op.masked_rows == "zero" else total
        counts = total > 0 if self.op.masked_rows == "any NaN is zero" else k.index(self.length) > 0
        scale, mixed, rows = 1 / total, self.mixed.at(panel), k.roomy_scratch(FLOAT32, width, self.lanes, self.width)
        with k.loop(self.width) as line:
            mixed[line, self.all] = counts.select(mixed[line, self.all] * scale, 0)
        copy_panel(k, rows.part(1, 0, width), mixed.permuted((1, 0)), k.index(0), self.lanes, width)
        with k.loop((k.index(self.rows) - top).at_most(self.lanes)) as row:
            for columns in k.vector_loop(self.width, self.micro.lanes):
                self.result[*matrix, top + row, columns] = rows[row, columns]
