"""The kernel that walks decision trees. `ops/packed_forest.py` describes their form.

Several walks take their steps in turn, in scalar registers: gathers are no faster than the loads that they stand for.
Groups of rows go down one tree, which stays in cache for the block. A row that is left over goes down several trees.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from fusile.ir.dims import Size, ceil_divide, static
from fusile.ir.dtypes import FLOAT64
from fusile.targets.cpu.codegen.kernel import Kernel
from fusile.targets.cpu.codegen.tensor import Index, Lanes, Tensor
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.kernels.registry import kernel
from fusile.targets.cpu.ops.packed_forest import (
    CATEGORIES,
    IN_FLIGHT,
    LEAF_LANES,
    LOW_HALF,
    WORD,
    PackedForest,
    field_shifts,
    highest_key,
)

_KEYS, _MASKS = 0, 1


@dataclass(frozen=True)
class _Columns:
    features: Tensor
    nan_keys: Tensor
    categories: Tensor
    shift: int

    def scratch(self, k: Kernel, rows: Size) -> Tensor:
        return k.scratch(WORD, rows, 2 if self.categories.dims[0] else 1, 1 + self.features.dims[0])

    def fill(self, k: Kernel, columns: Tensor, row: Tensor) -> None:
        count, sets = static(self.features.dims[0]), static(self.categories.dims[0])
        ordered, lanes = count - sets, k.isa.lanes(WORD)
        columns[_KEYS, 0] = k.constant(0, WORD)
        if ordered >= lanes:
            with k.loop(ordered, step=lanes) as start:
                at = Lanes(start.at_most(ordered - lanes), lanes)
                columns[_KEYS, at + 1] = self._key(row, at) << self.shift
        else:
            for column in range(ordered):
                columns[_KEYS, column + 1] = self._key(row, column) << self.shift
        if not sets:
            return
        everything = k.constant(-1, WORD)
        for at in k.vector_loop(1 + ordered, lanes):
            columns[_MASKS, at] = everything
        with k.loop(sets) as index:
            place = ordered + index
            hits = self.categories[index, Lanes(k.index(0), CATEGORIES)].equals(self._key(row, place))
            columns[_KEYS, place + 1] = everything.like(highest_key(row.dtype) << self.shift)
            columns[_MASKS, place + 1] = ~((~hits.as_bits()).convert(WORD) << self.shift)

    def _key(self, row: Tensor, at: Index) -> Value:
        value = row[[self.features[[at]]]]
        bits, middle = value.bitcast(np.dtype(f"u{row.dtype.itemsize}")), highest_key(row.dtype) // 2 + 1
        key = (bits >= middle).select(-bits, bits + middle)
        return value.is_nan().select(self.nan_keys[[at]], key.convert(WORD))


@dataclass(frozen=True)
class _Walker:
    k: Kernel
    nodes: Tensor
    column_bits: int
    test_shift: int
    child_shift: int

    def _link(self, slot: Value) -> Value:
        return self.nodes[slot, self.nodes.dims[1] - 1]

    def _column(self, link: Value) -> Value:
        return link & (1 << self.column_bits) - 1

    def _step(self, slot: Value, columns: Tensor) -> Value:
        test, link = self.nodes[slot, 0], self._link(slot)
        column = self._column(link)
        if columns.dims[0] != 1:
            test &= columns[_MASKS, column]
        total = test + columns[_KEYS, column]
        if self.nodes.dims[1] == 1:
            return total >> self.child_shift
        return (link >> self.child_shift) + (total < test).convert(WORD)

    def walk(self, roots: Sequence[Value], rows: Sequence[Tensor], blind_steps: Value) -> list[Value]:
        """The leaf of each walk."""
        slots = [self.k.var(root.convert(WORD)) for root in roots]

        def step() -> None:
            for slot, columns in zip(slots, rows, strict=True):
                slot.value = self._step(slot.value, columns)

        with self.k.loop(self.k.index(blind_steps)):
            step()
        with self.k.forever() as leave_if:
            leave_if(self._column(reduce(Value.__or__, (self._link(slot.value) for slot in slots))).equals(0))
            step()
        return [self.nodes[slot.value, 0] >> self.test_shift & LOW_HALF for slot in slots]


class _Totals:
    """A row of results for each row of a block, and room for the last one to spread over a group."""

    def __init__(self, k: Kernel, op: PackedForest, leaves: Tensor, first_targets: Tensor) -> None:
        self.k, self.op, self.leaves, self.first_targets = k, op, leaves, first_targets
        self.width = static(leaves.dims[1])
        self.length = self.width + (op.targets - 1 if op.scattered else 0)
        self.rows = k.scratch(FLOAT64, op.block_rows + 2 * IN_FLIGHT, self.length)  # `clear` ends on a whole vector

    def _combine(self, a: Value, b: Value) -> Value:
        return a + b if self.op.combine == "sum" else a.at_most(b) if self.op.combine == "min" else a.at_least(b)

    def clear(self, first: Value, count: Value | int) -> None:
        lanes = self.k.isa.lanes(FLOAT64)
        with self.k.loop(count * self.length, step=lanes) as at:
            (self.rows.at(first).pointer + at).store(self.k.constant(self.op.neutral, FLOAT64).splat(lanes))

    def add(self, first: Value, leaves: Sequence[Value]) -> None:
        """One leaf to each row from `first` on."""
        lanes = min(self.width, LEAF_LANES)
        for row, leaf in enumerate(leaves):
            target = self.k.index(self.first_targets[[leaf]] if self.op.scattered else 0)
            with self.k.loop(self.width, step=lanes) as start:
                at = Lanes(start, lanes)
                values = self.leaves[leaf, at].convert(FLOAT64)
                self.rows[first + row, at + target] = self._combine(self.rows[first + row, at + target], values)

    def gather(self, first: Value) -> None:
        """Combines a group of rows into its first."""
        with self.k.loop(self.op.targets) as target:
            self.rows[first, target] = reduce(self._combine, (self.rows[first + n, target] for n in range(IN_FLIGHT)))


@kernel(PackedForest)
def packed_forest(
    k: Kernel,
    op: PackedForest,
    result: Tensor,
    x: Tensor,
    nodes: Tensor,
    depths: Tensor,
    features: Tensor,
    nan_keys: Tensor,
    categories: Tensor,
    leaves: Tensor,
    first_targets: Tensor,
) -> None:
    walker = _Walker(k, nodes, op.column_bits, *field_shifts(x.dtype, op.column_bits, static(nodes.dims[1])))
    columns = _Columns(features, nan_keys, categories, walker.test_shift)
    keys, totals = columns.scratch(k, op.block_rows), _Totals(k, op, leaves, first_targets)
    group = range(IN_FLIGHT)
    with k.parallel([op.parts, ceil_divide(x.dims[0], op.block_rows)], op.block_rows * op.steps) as (part, block):
        first_row, first_tree = block * op.block_rows, part * op.trees_per_part
        count = (k.index(x.dims[0]) - first_row).at_most(op.block_rows)
        last_tree = (first_tree + op.trees_per_part).at_most(op.trees)
        grouped = count - count % IN_FLIGHT
        with k.loop(count) as row:
            columns.fill(k, keys.at(row), x.at(first_row + row))

        totals.clear(k.index(0), grouped)
        with k.when(grouped > 0), k.loop(last_tree, start=first_tree) as tree, k.loop(grouped, step=IN_FLIGHT) as row:
            near = keys.part(0, row, IN_FLIGHT)
            totals.add(row, walker.walk([tree] * IN_FLIGHT, [near.at(n) for n in group], depths[[tree]]))

        with k.loop(count, start=grouped) as row:
            totals.clear(row, IN_FLIGHT)
            with k.loop(last_tree, start=first_tree, step=IN_FLIGHT) as tree:
                deepest = reduce(Value.at_least, (depths[[tree + n]] for n in group))
                totals.add(row, walker.walk([tree + n for n in group], [keys.at(row)] * IN_FLIGHT, deepest))
            totals.gather(row)

        with k.loop(count) as row, k.loop(op.targets) as target:
            result[part, first_row + row, target] = totals.rows[row, target]
