"""The kernel for any chain of pointwise operators and reductions."""

from collections import ChainMap
from collections.abc import Iterator, Sequence

from fusile.ir.dims import Size, ceil_divide, product, typical
from fusile.ir.dtypes import DType, working_type
from fusile.ir.module import Instruction, Module, ancestors
from fusile.ir.shape import Shape, broadcast_dims
from fusile.ops.pointwise import Erf, Exp, Log, Pow, Sigmoid, Tanh
from fusile.ops.reduce import Reduce, ReduceSum, neutral_element
from fusile.targets.cpu.codegen.kernel import Kernel
from fusile.targets.cpu.codegen.pointer import rounded_to
from fusile.targets.cpu.codegen.tensor import Index, Lanes, Tensor, regrouped
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.kernels.pointwise import combine, emit_chain
from fusile.targets.cpu.kernels.sums import in_blocks

_COSTLY = (Exp, Log, Pow, Tanh, Erf, Sigmoid)
_SUMMED_AT_ONCE = 32  # terms in each lane


def write_chain(k: Kernel, body: Module, result: Tensor, operands: Sequence[Tensor]) -> None:
    reductions = [at for at in body if isinstance(at.op, Reduce)]
    if reductions:
        _Rows(k, body, reductions, result, operands).write()
        return
    tensors = [result, *(operand.broadcast_to(result.dims) for operand in operands)]
    (result, *operands), _ = regrouped(tensors, result.shape.order)
    sources = dict(zip(body.parameters.values(), operands, strict=True))
    for index in k.elements(result, *_types(body), cost=_cost(body)):
        result[index] = emit_chain(k, body.results[0], {}, sources, index)


def _types(body: Module) -> list[DType]:
    return [at.dtype for at in body if at.shape.is_numeric]


def _cost(body: Module) -> int:
    return 1 + 2 * sum(isinstance(at.op, (*_COSTLY, Reduce)) for at in body)


class _Rows:
    """A row is all the elements that one result of the reductions stands for.

    Each reduction is one loop along the row, which computes its operand anew. If the row runs along memory, so do
    the vectors. Otherwise each lane has a row of its own.
    """

    def __init__(
        self, k: Kernel, body: Module, reductions: list[Instruction], result: Tensor, operands: Sequence[Tensor]
    ) -> None:
        self.k, self.body = k, body
        full, row = reductions[0].inputs[0].dims, reductions[0].dims
        self.reduced = [axis for axis in range(len(full)) if row[axis] == 1 != full[axis]]
        full = broadcast_dims(result.dims, *(operand.dims for operand in operands))  # it may be a part of the body's
        tensors = [tensor.broadcast_to(full) for tensor in (result, *operands)]
        leader = max(tensors[1:] or tensors, key=lambda tensor: sum(stride != 0 for stride in tensor.shape.strides))
        order = [axis for axis in leader.shape.order if full[axis] != 1]
        groups = ([axis for axis in order if (axis in self.reduced) == inside] for inside in (False, True))
        (self.result, *operands), (self.outer, self.inner) = regrouped(tensors, *groups)
        self.sources = dict(zip(body.parameters.values(), operands, strict=True))
        across = bool(self.outer) and typical(self.outer[-1]) >= k.isa.lanes(result.dtype)
        short = not self.inner or typical(self.inner[-1]) < k.isa.lanes(result.dtype)
        self.along = bool(self.inner) and not (across and (short or order[-1] not in self.reduced))
        self.lanes = k.lanes_for(self.inner[-1], *_types(body)) if self.along else 1
        self.stashes: dict[Instruction, Tensor] = {}

    def write(self) -> None:
        cost = product(self.inner) * _cost(self.body)
        if self.along or not self.outer:
            with self.k.parallel(self.outer, cost) as outer:
                self._write_row(outer, 1)
            return
        rows = self.result.viewed(Shape(self.result.dtype, self.outer))
        for outer_lanes in self.k.elements(rows, *_types(self.body), cost=cost):
            self._write_row(outer_lanes, max(at.count if isinstance(at, Lanes) else 1 for at in outer_lanes))

    def _is_per_row(self, at: Instruction) -> bool:
        lacking = len(self.body.results[0].dims) - len(at.dims)
        return all(axis < lacking or at.dims[axis - lacking] == 1 for axis in self.reduced)

    def _write_row(self, outer: Sequence[Index], rows_at_once: int) -> None:
        self.stashes = {}
        [last], per_row = self.body.results, dict[Instruction, Value]()
        start = [*outer, *[0] * len(self.inner)]
        for at in ancestors(last):
            if isinstance(at.op, Reduce):
                per_row[at] = self._reduce(at, outer, per_row, rows_at_once * self.lanes)
            elif self._is_per_row(at):
                emit_chain(self.k, at, per_row, self.sources, start)
        if last in per_row:
            self.result[start] = per_row[last]
            return
        for inner in self._positions():
            self.result[*outer, *inner] = self._element(last, outer, inner, per_row)

    def _positions(self) -> Iterator[Sequence[Index]]:
        loops: list[Size] = self.inner[:-1] if self.along else self.inner
        with self.k.nest(loops) as leading:
            if self.along:
                for lanes in self.k.vector_loop(self.inner[-1], self.lanes):
                    yield (*leading, lanes)
            else:
                yield leading

    def _element(
        self, at: Instruction, outer: Sequence[Index], inner: Sequence[Index], per_row: dict[Instruction, Value]
    ) -> Value:
        known = ChainMap({kept: stash[inner] for kept, stash in self.stashes.items()}, per_row)
        return emit_chain(self.k, at, known, self.sources, [*outer, *inner])

    def _reduce(self, at: Instruction, outer: Sequence[Index], per_row: dict[Instruction, Value], lanes: int) -> Value:
        assert isinstance(at.op, Reduce)
        k, [x] = self.k, at.inputs
        neutral = k.constant(neutral_element(at.op.combine, at.dtype), at.dtype)
        total = k.var(neutral.splat(lanes))
        stash = (
            k.roomy_scratch(working_type(x.dtype), lanes, *self.inner) if self._is_worth_keeping(x, per_row) else None
        )
        steps = product([*self.inner[:-1], *(ceil_divide(length, self.lanes) for length in self.inner[-1:])])
        with in_blocks(k, [total], steps if isinstance(at.op, ReduceSum) else 0, _SUMMED_AT_ONCE) as count_step:
            for inner in self._positions():
                value = self._element(x, outer, inner, per_row)
                if stash:
                    stash[inner] = value
                if self.along and k.mask is not None:
                    value = k.mask.select(value, neutral)
                total.value = combine(at.op.combine, total.value, value)
                count_step()
        if stash:
            self.stashes[x] = stash
        result = total.value
        while self.along and result.lanes > 1:
            result = combine(at.op.combine, *result.halves())
        return rounded_to(result, at.dtype)

    def _is_worth_keeping(self, x: Instruction, per_row: dict[Instruction, Value]) -> bool:
        """Softmax's exponentials, for one, are needed again by the last loop."""
        steps = ancestors(x, stop=lambda at: at in per_row or at in self.stashes)
        return self.along and len(x.readers) > 1 and any(isinstance(at.op, _COSTLY) for at in steps)
