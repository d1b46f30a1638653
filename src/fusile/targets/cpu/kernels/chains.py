"""The kernel for any chain of pointwise operators and reductions."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from functools import partial

from fusile.ir.dims import Size, ceil_divide, product, typical
from fusile.ir.dtypes import DType, working_type
from fusile.ir.module import Instruction, Module, ancestors
from fusile.ir.shape import Shape
from fusile.ops.fused import Fused
from fusile.ops.pointwise import Erf, Exp, Log, Pow, Sigmoid, Tanh
from fusile.ops.reduce import Reduce, ReduceSum, neutral_element
from fusile.targets.common.rows import Rows
from fusile.targets.cpu.codegen.kernel import Kernel
from fusile.targets.cpu.codegen.pointer import rounded_to
from fusile.targets.cpu.codegen.tensor import Index, Lanes, Tensor, regrouped
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.kernels.pointwise import Table, combine, emit_chain
from fusile.targets.cpu.kernels.sums import in_blocks
from fusile.targets.cpu.ops.lookup import Lookup, is_table

Results = list[tuple[Instruction, Tensor]]
Known = MutableMapping[Instruction, Value]

_COSTLY = (Exp, Log, Pow, Tanh, Erf, Sigmoid)
_SUMMED_AT_ONCE = 32  # terms in each lane


def write_chain(k: Kernel, op: Fused, tensors: Sequence[Tensor]) -> None:
    """The results come first, and then the operands."""
    given = dict(zip(op.body.parameters.values(), tensors[op.result_count :], strict=True))
    views = [Table.of(at, given[at.inputs[0]]) if at.inputs else given[at] for at in _sources(op)]
    tensors = [*tensors[: op.result_count], *views]
    if op.reductions:
        _RowWriter(k, op, tensors).write()
        return
    tensors, _ = regrouped([tensor.broadcast_to(tensors[0].dims) for tensor in tensors], tensors[0].shape.order)
    results, sources = _by_instruction(op, tensors)
    for index in k.elements(tensors[0], *_types(op.body), cost=_cost(op.body)):
        _store(k, results, {}, sources, index)


def _sources(op: Fused) -> list[Instruction]:
    """What is read from memory."""
    lookups = (at for at in op.body if isinstance(at.op, Lookup))
    return [*(at for at in op.body.parameters.values() if not is_table(at)), *lookups]


def _by_instruction(op: Fused, tensors: Sequence[Tensor]) -> tuple[Results, dict[Instruction, Tensor]]:
    results = list(zip(op.body.results, tensors, strict=False))
    return results, dict(zip(_sources(op), tensors[len(results) :], strict=True))


def _store(
    k: Kernel, results: Results, known: Known, sources: Mapping[Instruction, Tensor], index: Sequence[Index]
) -> None:
    """All are computed before any is stored, since one may lie over an operand of the others."""
    for tensor, value in [(tensor, emit_chain(k, at, known, sources, index)) for at, tensor in results]:
        tensor[index] = value


def _types(body: Module) -> list[DType]:
    return [at.dtype for at in body if at.shape.is_numeric and not any(isinstance(x.op, Lookup) for x in at.readers)]


def _cost(body: Module) -> int:
    return 1 + 2 * sum(isinstance(at.op, (*_COSTLY, Reduce)) for at in body)


class _RowWriter:
    """A row is all the elements that one result of the reductions stands for.

    Each reduction is one loop along the row, which computes its operand anew. If the row runs along memory, so do
    the vectors. Otherwise each lane has a row of its own.
    """

    def __init__(self, k: Kernel, op: Fused, tensors: Sequence[Tensor]) -> None:
        self.k, self.op, self.body, result = k, op, op.body, tensors[0]
        self.rows = rows = Rows.of(op, result.shape, [x.shape for x in tensors[op.result_count :]])
        tensors = [tensor.broadcast_to(rows.dims) for tensor in tensors]
        tensors, (self.outer, self.inner) = regrouped(tensors, rows.outer, rows.inner)
        self.results, self.sources = _by_instruction(op, tensors)
        across = bool(self.outer) and typical(self.outer[-1]) >= k.isa.lanes(result.dtype)
        short = not self.inner or typical(self.inner[-1]) < k.isa.lanes(result.dtype)
        self.along = bool(self.inner) and not (across and (short or not rows.lie_along_memory))
        self.lanes = k.lanes_for(self.inner[-1], *_types(op.body)) if self.along else 1
        self.stashes: dict[Instruction, Tensor] = {}
        self.stored: dict[Instruction, Tensor] = {}  # results that later loops read back

    def write(self) -> None:
        cost = product(self.inner) * _cost(self.body)
        if self.along or not self.outer:
            with self.k.parallel(self.outer, cost) as outer:
                self._write_row(outer, 1)
            return
        _, result = self.results[0]
        rows = result.viewed(Shape(result.dtype, self.outer))
        for outer_lanes in self.k.elements(rows, *_types(self.body), cost=cost):
            self._write_row(outer_lanes, max(at.count if isinstance(at, Lanes) else 1 for at in outer_lanes))

    def _write_row(self, outer: Sequence[Index], rows_at_once: int) -> None:
        self.stashes, self.stored = {}, {}
        per_row, start = dict[Instruction, Value](), [*outer, *[0] * len(self.inner)]
        for at in self.body:
            if isinstance(at.op, Reduce):
                per_row[at] = self._reduce(at, outer, per_row, rows_at_once * self.lanes)
            elif at.readers and not is_table(at) and self.rows.is_per_row(at):
                emit_chain(self.k, at, per_row, self.sources, start)
        results = [(at, tensor) for at, tensor in self.results if at not in self.stored]
        if self.rows.is_per_row(self.body.results[0]):
            _store(self.k, results, per_row, self.sources, start)
            return
        for inner in self._positions():
            _store(self.k, results, self._known(outer, inner, per_row), self.sources, [*outer, *inner])

    def _positions(self) -> Iterator[Sequence[Index]]:
        loops: list[Size] = self.inner[:-1] if self.along else self.inner
        with self.k.nest(loops) as leading:
            if self.along:
                for lanes in self.k.vector_loop(self.inner[-1], self.lanes):
                    yield (*leading, lanes)
            else:
                yield leading

    def _known(self, outer: Sequence[Index], inner: Sequence[Index], per_row: dict[Instruction, Value]) -> Known:
        stashed = {at: stash[inner] for at, stash in self.stashes.items()}
        return ChainMap(stashed, {at: result[*outer, *inner] for at, result in self.stored.items()}, per_row)

    def _reduce(self, at: Instruction, outer: Sequence[Index], per_row: dict[Instruction, Value], lanes: int) -> Value:
        assert isinstance(at.op, Reduce)
        k, [x] = self.k, at.inputs
        neutral = k.constant(neutral_element(at.op.combine, at.dtype), at.dtype)
        total = k.var(neutral.splat(lanes))
        early = [pair for pair in self.results if pair[0] in self.op.early_results and at is self.op.reductions[0]]
        kept = self._is_worth_keeping(x, {*per_row, *self.stashes, *self.stored, *dict(early)})
        stash = k.roomy_scratch(working_type(x.dtype), lanes, *self.inner) if kept else None
        steps = product([*self.inner[:-1], *(ceil_divide(length, self.lanes) for length in self.inner[-1:])])
        with in_blocks(k, [total], steps if isinstance(at.op, ReduceSum) else 0, _SUMMED_AT_ONCE) as count_step:
            for inner in self._positions():
                known, index = self._known(outer, inner, per_row), [*outer, *inner]
                value = emit_chain(k, x, known, self.sources, index)
                _store(k, early, known, self.sources, index)
                if stash:
                    stash[inner] = value
                if self.along and k.mask is not None:
                    value = k.mask.select(value, neutral)
                total.value = combine(at.op.combine, total.value, value)
                count_step()
        if stash:
            self.stashes[x] = stash
        self.stored.update(early)
        result = total.value.fold(partial(combine, at.op.combine)) if self.along else total.value
        return rounded_to(result, at.dtype)

    def _is_worth_keeping(self, x: Instruction, at_hand: set[Instruction]) -> bool:
        """Softmax's exponentials, for one, are needed again by the last loop."""
        steps = ancestors(x, stop=at_hand.__contains__)
        return self.along and len(x.readers) > 1 and any(isinstance(at.op, _COSTLY) for at in steps)
