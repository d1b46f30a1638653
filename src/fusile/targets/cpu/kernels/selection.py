"""The kernel that finds the best elements of each row: a few with a heap, and many with a radix sort."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fusile.ir.dims import Size, at_most, maximum, minimum, product
from fusile.ops.selection import TopIndices
from fusile.targets.cpu.codegen.kernel import Kernel
from fusile.targets.cpu.codegen.tensor import Index, Lanes, Tensor
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.kernels.ordering import Entry, Heap, RadixSort, key_type, sort_key
from fusile.targets.cpu.kernels.registry import kernel

_FEW = 32  # a heap is faster for so many elements, or for one in so many
_LEAST_SHARE = 1 << 15  # elements of a row that are worth a task of their own
_MOST_SHARES = 16  # since each of them reads all of the row
_SAMPLES = 512


@dataclass
class _Row:
    k: Kernel
    x: Tensor
    largest: bool

    def key(self, at: Index) -> Value:
        return ~sort_key(self.x[[at]]) if self.largest else sort_key(self.x[[at]])

    def entries(self, wanted: Callable[[Value, Lanes], Value]) -> Iterator[Entry]:
        """Loops over those that are wanted, which is judged a vector of keys at a time."""
        [length] = self.x.dims
        for at in self.k.vector_loop(length, self.k.lanes_for(length, self.x.dtype)):
            with self.k.indices_where(wanted(self.key(at), at), at) as place:
                yield Entry(self.key(place), place)


@kernel(TopIndices)
def top_indices(k: Kernel, op: TopIndices, result: Tensor, x: Tensor) -> None:
    order = [*(axis for axis in range(len(x.dims)) if axis != op.axis), op.axis]
    result, x = result.permuted(order), x.permuted(order)
    *rows, length = x.dims
    may_sort = not (at_most(op.count, _FEW) or at_most(_FEW * op.count + 1, length))
    longest = minimum(length, _FEW * op.count) if may_sort else 0
    shares = maximum(minimum(longest // _LEAST_SHARE, _MOST_SHARES // maximum(product(rows), 1)), 1)
    with k.parallel([*rows, shares], length) as (*at, share):
        row, places, count = _Row(k, x.at(*at), op.largest), result.at(*at), k.index(op.count)
        few = (count <= _FEW) | (count * _FEW < length)
        with k.when(few & share.equals(0) & (count > 0)):
            _choose_few(k, row, places)
        if may_sort:
            with k.when(~few):
                _sort_share(k, row, places, longest, share, shares)


def _choose_few(k: Kernel, row: _Row, places: Tensor) -> None:
    [count] = places.dims
    heap = Heap(k, row.x.dtype, count)
    for entry in row.entries(lambda keys, at: (keys < heap.last.key) | (at.start < count)):
        heap.offer(entry)
    heap.drain(places)


def _sort_share(k: Kernel, row: _Row, places: Tensor, capacity: Size, share: Value, shares: Size) -> None:
    """Each task sorts one range of keys. It counts the keys before that, and so knows where its results go."""
    sort, before = RadixSort(k, row.x.dtype, capacity), k.var(0)
    low, high = _range_of_share(k, row, share, shares)

    def wanted(keys: Value, at: Lanes) -> Value:
        before.value += k.in_range(keys < low, at).count()
        return (keys >= low) & ((keys < high) | share.equals(shares - 1))

    for entry in row.entries(wanted):
        sort.add(entry)
    with k.when((missing := k.index(places.dims[0]) - before.value) > 0):
        ordered = sort.sorted_places()
        with k.loop(sort.count.value.at_most(missing)) as at:
            places[[before.value + at]] = ordered[[at]]


def _range_of_share(k: Kernel, row: _Row, share: Value, shares: Size) -> tuple[Value, Value]:
    """The ranges hold equal parts of a sample of the row. All tasks draw the same one, so they agree."""
    dtype = key_type(row.x.dtype)
    low, high = (k.var(k.constant(0, dtype)) for _ in range(2))
    if shares == 1:
        return low.value, high.value
    sample, lanes = k.scratch(dtype, _SAMPLES), k.isa.lanes(dtype)
    with k.when(k.index(shares) > 1):
        with k.loop(_SAMPLES) as at:
            sample[[at]] = row.key(at * row.x.dims[0] // _SAMPLES)
        for bound, earlier in ((low, share), (high, share + 1)):
            with k.loop(8 * dtype.itemsize) as done:  # a binary search, which sets the highest bit first
                guess, below = bound.value | (k.index(1) << 8 * dtype.itemsize - 1 - done).convert(dtype), k.var(0)
                for part in k.vector_loop(_SAMPLES, lanes):
                    below.value += (sample[[part]] < guess).count()
                bound.value = (below.value * shares < earlier * _SAMPLES).select(guess, bound.value)
    return low.value, high.value
