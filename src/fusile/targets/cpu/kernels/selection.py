"""The kernel that finds the best elements of each row, with a heap."""

from __future__ import annotations

from typing import NamedTuple

from fusile.ir.dims import Size
from fusile.ir.dtypes import INT32, INT64, finite_range
from fusile.ops.selection import TopIndices
from fusile.targets.cpu.codegen.kernel import Kernel
from fusile.targets.cpu.codegen.tensor import Tensor
from fusile.targets.cpu.codegen.value import Operand, Value
from fusile.targets.cpu.kernels.registry import kernel

_LOWEST, _HIGHEST = finite_range(INT64)


def _sort_key(x: Value) -> Value:
    """An int64 that is ordered as `x` is, with both zeros equal and NaN above all."""
    if x.dtype.kind == "f":
        bits = x.bitcast(INT64 if x.dtype.itemsize == 8 else INT32)
        magnitude = (bits & finite_range(bits.dtype)[1]).convert(INT64)
        return x.is_nan().select(_HIGHEST, (bits < 0).select(-magnitude, magnitude))
    return x.convert(INT64) ^ _LOWEST if x.dtype.kind == "u" else x.convert(INT64)


class _Entry(NamedTuple):
    key: Value
    place: Value

    def loses_to(self, other: _Entry) -> Value:
        return (self.key < other.key) | (self.key.equals(other.key) & (self.place > other.place))


class _Heap:
    """The best entries so far, with the worst of them at the root."""

    def __init__(self, k: Kernel, capacity: Size) -> None:
        self.k, self.slots = k, k.scratch(INT64, capacity, 2)

    def __getitem__(self, slot: Operand) -> _Entry:
        return _Entry(self.slots[slot, 0], self.slots[slot, 1])

    def __setitem__(self, slot: Operand, entry: _Entry) -> None:
        self.slots[slot, 0], self.slots[slot, 1] = entry

    def replace_root(self, entry: _Entry, size: Value) -> None:
        hole = self.k.var(0)
        with self.k.forever() as leave_if:
            left = 2 * hole.value + 1
            leave_if(left >= size)
            right = (left + 1).at_most(size - 1)
            worse = self[right].loses_to(self[left]).select(right, left)
            leave_if(entry.loses_to(child := self[worse]))
            self[hole.value] = child
            hole.value = worse
        self[hole.value] = entry


@kernel(TopIndices)
def top_indices(k: Kernel, op: TopIndices, result: Tensor, x: Tensor) -> None:
    order = [*(axis for axis in range(len(x.dims)) if axis != op.axis), op.axis]
    result, x = result.permuted(order), x.permuted(order)
    *rows, length = x.dims
    heap, count = _Heap(k, op.count), k.index(op.count)
    with k.parallel(rows, length) as row, k.when(count > 0):
        with k.loop(count) as slot:
            heap[slot] = _Entry(k.index(_LOWEST), k.index(_HIGHEST))  # any element beats this
        with k.loop(length) as place:
            key = _sort_key(x[*row, place])
            entry = _Entry(key if op.largest else ~key, place)
            with k.when(heap[0].loses_to(entry)):
                heap.replace_root(entry, count)
        with k.loop(count) as taken:
            last = count - 1 - taken
            result[*row, last] = heap[0].place
            heap.replace_root(heap[last], last)
