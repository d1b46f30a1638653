"""The kernel for top-k: a merge sort that keeps only the first k of each sorted run."""

from collections.abc import Sequence

from fusile.ir.dims import ceil_divide, minimum
from fusile.ir.dtypes import INT32, INT64, DType, finite_range, is_float
from fusile.ir.lazy import cached_property
from fusile.ops.selection import TopIndices
from fusile.targets.gpu.codegen.kernel import Kernel
from fusile.targets.gpu.codegen.tensor import Span, Tensor, Walk, block, extent, tiles, walks
from fusile.targets.gpu.codegen.value import Index, Value, every
from fusile.targets.gpu.kernels.chains import along_rows
from fusile.targets.gpu.kernels.registry import Writer, kernel
from fusile.targets.gpu.planning.plans import Plan, merge_plans, power_of_two

_WAYS = 16  # runs that a later phase merges into one


def _key_type(dtype: DType) -> DType:
    return INT64 if dtype.itemsize == 8 else INT32


def _sort_key(x: Value) -> Value:
    """A signed integer that is ordered as `x` is, with both zeros equal and NaN above all."""
    signed = _key_type(x.dtype)
    if x.dtype.itemsize < 4 or x.dtype == signed:
        return x.to(signed)
    bits, (lowest, highest) = x.bits_as(signed), finite_range(signed)
    if not is_float(x.dtype):
        return bits ^ lowest
    return x.is_nan().select(highest, (bits < 0).select(-(bits & highest), bits))


@kernel(TopIndices)
class Merging(Writer):
    """Each phase merges groups of runs, which begin as single elements.

    An entry's place in the merged run is the number of entries that precede it. So a block has a row for each of some
    entries, and a column for each run of its group, in which a binary search counts them.
    """

    op: TopIndices

    @cached_property
    def paths(self) -> tuple[list[Walk], list[Walk]]:
        [x], axis = self.operands, self.op.axis
        return walks(x.dims, (other for other in x.order if other != axis)), walks(x.dims, [axis])

    def plans(self, rows: int, length: int) -> Sequence[Plan]:
        return merge_plans(rows, length, self.arch)

    def write(self, k: Kernel, plan: Plan, result: Tensor, x: Tensor) -> None:
        length, ways, side = 1, plan.columns, 0
        while length == 1 or length < plan.depth:
            self._merge(k, plan, result, x, length, ways, side)
            length, side = length * max(ways, 2), 1 - side
            ways = min(_WAYS, plan.depth // length)

    def _entries(self, k: Kernel, side: int, row: Index) -> tuple[Tensor, Tensor]:
        """The keys, and the places that they came from. A run lies where its elements did."""
        [x] = self.operands
        start, types = row * k.index(x.dims[self.op.axis]), (_key_type(x.dtype), k.index_type)
        keys, places = (Tensor.scratch(k, f"parts{2 * side + at}", types[at], x.elements) for at in (0, 1))
        return keys.moved(start), places.moved(start)

    def _merge(self, k: Kernel, plan: Plan, result: Tensor, x: Tensor, length: int, ways: int, side: int) -> None:
        """A run stands for `length` elements. The first phase reads `x`, and the last one writes the result."""
        (others, [along]), count, height = self.paths, self.op.count, plan.rows * plan.columns // ways
        kept = minimum(length, count) if length > 1 else 1
        sizes = extent(others), ceil_divide(along.places, length), kept
        [tile] = k.programs(tiles(path := walks(sizes, range(3)), height))
        entries = block(k, path, tile, height, 0)
        nought = k.typed(entries.position) * 0  # makes a block even of an axis with one place
        row, run, slot = (k.let(nought + at) for at in k.unflattened(entries.position, sizes))
        own, group = k.let(run * length + slot, "own"), k.let(run // ways * (ways * length), "group")
        live = every([own < k.index(along.places), entries.inside])
        assert live

        def key_at(place: Value, mask: Value) -> Value:
            if length > 1:
                return self._entries(k, side, row)[0].moved(place).masked(mask).load()
            key = _sort_key(x.at(Span(others, row)).summed_along(Span([along], place, mask)).load())
            return k.let(~key if self.op.largest else key, "key")

        own_key, start = key_at(own, live), k.let(group + k.lanes(ways, 1) * length, "start")
        end = k.let((start + k.index(kept)).call("tl.minimum", k.index(along.places)), "end")
        longest, reached = power_of_two(kept) if isinstance(kept, int) else length, k.variable(start, "reached")
        with k.loop(0, longest.bit_length()) as step:
            probe = k.let(reached.value + (longest >> step) - 1, "probe")
            key = key_at(probe, there := k.let(live & (probe < end)))
            precedes = there & ((key < own_key) | (key.equals(own_key) & (probe < own)))
            reached.value = precedes.select(probe + 1, reached.value)
        rank = k.let(along_rows("sum", reached.value - start, keep_dims=True), "rank")
        chosen = k.let(live & (rank < k.index(count)), "chosen")
        place = self._entries(k, side, row)[1].moved(own).masked(live).load() if length > 1 else own
        if length * ways >= plan.depth:
            ranks = Span([along._replace(places=count)], rank, chosen)
            result.at(Span(others, row)).summed_along(ranks).store(place)
            return
        for merged, value in zip(self._entries(k, 1 - side, row), (own_key, place), strict=True):
            merged.moved(group + rank).masked(chosen).store(value)
