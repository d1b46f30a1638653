"""The loop over the depth, for any microkernel.

For the most part it is in a function of its own, compiled once for each microkernel, which leaves its sums in a small
buffer. That keeps each layer's kernel short. Where the depth is so small that the detour would count, it is inlined.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import ceil

from fusile.ir.dims import Size
from fusile.ir.dtypes import INT16, INT32, UINT8, DType
from fusile.targets.cpu.codegen.function import Code, Function
from fusile.targets.cpu.codegen.kernel import CACHE_LINE
from fusile.targets.cpu.codegen.pointer import Pointer
from fusile.targets.cpu.codegen.value import Operand, Value
from fusile.targets.cpu.microkernels.microkernel import Microkernel, Totals

STREAMS = 6  # panels at once for a single row
NARROW_STREAMS = 3  # of quantized weights, whose zero points and scales need registers too
_SHALLOW = 384  # lines
_PREFETCHED = 0.375  # the most of the next piece that one tile of rows can ask for
_LEAST_SUMS = 12  # that keep the units busy, and fit the fewest registers
_REST_ROWS, _EDGE_REST_ROWS = 7, 2  # up to which each number of rows that may be left over has its own code


@dataclass(frozen=True)
class Spills:
    """Extra lines of a panel of bytes, and for each the offset of its word in a row of the left matrix."""

    count: Operand
    offsets: Pointer
    lines: Pointer


@dataclass(frozen=True)
class Piece:
    """sum[r, c] = the sum over t and p of a[offset of r + t * tap_step + p] * panel[t * depth + p, c]

    All of these count elements. A last word may be half empty. Meanwhile, memory from `ahead` on is prefetched,
    `pace` bytes further for each prefetch.
    """

    a: Pointer
    panel: Pointer
    depth: Operand
    taps: Operand = 1
    tap_step: Operand = 0
    ahead: Pointer | None = None
    pace: Operand = 0
    spills: Spills | None = None

    def shared_among(self, micro: Microkernel, rows: Value) -> Callable[[Value], "Piece"]:
        """For the number of each tile of these rows, this piece with its share of prefetching as much as it holds."""
        if self.ahead is None:
            return lambda tile: self
        ahead, tiles = self.ahead.cast(UINT8), (rows + (micro.rows - 1)) // micro.rows
        prefetches = self.prefetches(micro, micro.unroll)
        per_prefetch = micro.unroll * micro.columns * self.panel.dtype.itemsize // prefetches
        pace = ((tiles + (per_prefetch - 1)) // tiles.at_least(1)).at_most(CACHE_LINE)
        rounds = self.a.function.index(self.depth) * self.taps // (micro.unroll * micro.per_word)
        return lambda tile: replace(self, ahead=ahead + tile * (pace * rounds * prefetches), pace=pace)

    def prefetches(self, micro: Microkernel, lines: int) -> int:
        """How many go with so many lines."""
        return ceil(_PREFETCHED * micro.eagerness * lines * micro.columns * self.panel.dtype.itemsize / CACHE_LINE)


def is_shallow(micro: Microkernel, depth: Size) -> bool:
    """Whether inlining the loop pays for the longer compile."""
    return isinstance(depth, int) and 0 < depth <= _SHALLOW * micro.per_word and micro.sums != INT32


def sum_tile(micro: Microkernel, piece: Piece, offsets: Sequence[Value], vectors: int) -> list[list[Value]]:
    """The sums for the rows at these offsets, and the panel's first `vectors` vectors."""
    k, width = Function.of(piece.a), micro.columns
    depth, fetched = k.index(piece.depth), k.var(0)
    # A small tile keeps several sets of sums, so that it does not wait for each addition.
    wanted = max(_LEAST_SUMS, k.isa.registers // 2) // (len(offsets) * vectors)
    ways = [micro.start(k, len(offsets), vectors) for _ in range(max(1, min(micro.unroll // micro.chain, wanted)))]

    def right(lines: Pointer, count: int) -> list[list[Value]]:
        starts = range(0, vectors * micro.lanes, micro.lanes)
        return [[(lines + (step * width + start)).load(micro.lanes) for step in range(count)] for start in starts]

    def add(totals: Totals, rows: Sequence[Pointer], lines: Pointer, count: int) -> None:
        micro.add_lines(totals, (micro.load_left(row, count) for row in rows), right(lines, count))

    length = depth // micro.per_word
    whole = length - length % micro.unroll
    with k.loop(piece.taps) as tap:
        left = [(piece.a + (offset + tap * piece.tap_step)).cast(micro.word) for offset in offsets]
        panel = piece.panel + tap * length * width
        loops = (0, whole, micro.unroll, micro.chain), (whole, length, 1, 1)
        for start, stop, steps, chain in loops[: 1 + (micro.unroll > 1)]:
            with k.loop(stop, start=start, step=steps) as p:
                if piece.ahead:
                    for line in range(count := piece.prefetches(micro, steps)):
                        (piece.ahead + fetched.value + line * CACHE_LINE).prefetch()
                    fetched.value += k.index(piece.pace) * count
                for number, step in enumerate(range(0, steps, chain)):
                    rows = [row + p + step for row in left]
                    add(ways[number % len(ways)], rows, panel + p * width + step * width, chain)
        if micro.per_word == 2:
            with k.when(2 * length < depth):
                halves = ([(row + length).cast(INT16)[0].convert(INT32) & 0xFFFF] for row in left)
                micro.add_lines(ways[0], halves, right(panel + length * width, 1))
    if spills := piece.spills:
        with k.loop(spills.count) as spill:
            rows = [(piece.a + offset + spills.offsets[spill]).cast(micro.word) for offset in offsets]
            add(ways[0], rows, spills.lines + spill * width, 1)
    return _final(micro, ways)[: len(offsets)]


def _final(micro: Microkernel, ways: Sequence[Totals]) -> list[list[Value]]:
    cells = (zip(*rows, strict=True) for rows in zip(*ways, strict=True))
    return micro.in_rows([[sum((way.value for way in others), first.value) for first, *others in row] for row in cells])


def call_strip(
    micro: Microkernel, piece: Piece, rows: Value, offsets: Pointer, sums: Pointer, adding: Operand = 0, edge: int = 0
) -> None:
    """Any number of rows times a piece of one panel, or its first `edge` vectors.

    The sums go to memory, a line for each row, or are added to it.
    """
    operands = [piece.a, piece.panel, piece.depth, piece.taps, piece.tap_step, piece.ahead or piece.panel]
    if spills := piece.spills:
        operands += [spills.count, spills.offsets, spills.lines]
    routine = strip_routine(micro, piece.panel.dtype, edge or micro.vectors, spills is not None)
    Function.of(rows).invoke(routine, rows, offsets, sums, adding, *operands)


@cache
def strip_routine(micro: Microkernel, stored: DType, vectors: int, with_spills: bool = False) -> Code:
    """The panel's words are `stored` in that type."""
    k = Function(micro.isa)
    integer, pointer = k.integer_parameter, k.pointer_parameter
    rows, offsets, sums, adding = integer(), pointer(), pointer(micro.sums), integer()
    whole = Piece(pointer(micro.dtype), pointer(stored), integer(), integer(), integer(), pointer(UINT8))
    if with_spills:
        whole = replace(whole, spills=Spills(integer(), pointer(), pointer(stored)))
    piece, done = whole.shared_among(micro, rows), k.var(0)
    rest = min(micro.rows - 1, _REST_ROWS if vectors == micro.vectors else _EDGE_REST_ROWS)
    for height in (micro.rows, *range(rest, 0, -1)):
        with k.loop(rows - (height - 1), start=done.value, step=height) as top:
            tile = sum_tile(micro, piece(top // micro.rows), [offsets[top + row] for row in range(height)], vectors)
            _store(micro, tile, sums + top * micro.columns, adding > 0)
            done.value = top + height
    return k.code()


def _store(micro: Microkernel, tile: list[list[Value]], sums: Pointer, adding: Value) -> None:
    """Vectors that an edge leaves out are zero, since stray subnormal numbers would slow the epilogue."""
    k, lanes = Function.of(sums), micro.lanes
    places = [[sums + (row * micro.columns + at) for at in range(0, micro.columns, lanes)] for row in range(len(tile))]
    with k.when(adding):
        for line, totals in zip(places, tile, strict=True):
            for place, total in zip(line, totals, strict=False):
                place.store(total + place.load(lanes))
    with k.when(~adding):
        for line, totals in zip(places, tile, strict=True):
            for at, place in enumerate(line):
                place.store(totals[at] if at < len(totals) else k.constant(0, micro.sums).splat(lanes))


@cache
def product_routine(micro: Microkernel, stride: int, faded: bool) -> Code:
    """`(rows, depth, a, panel, sums)`, for operands that are in cache, with the rows of `a` a `stride` apart.

    If `faded`, the sums are added to what was there, times a factor for each column, which a last argument points to.
    """
    k, lanes = Function(micro.isa), micro.lanes
    rows, depth = k.integer_parameter(), k.integer_parameter()
    a, panel, sums, *factors = (k.pointer_parameter(micro.sums) for _ in range(3 + faded))
    done = k.var(0)
    for height in dict.fromkeys((micro.rows, 4, 1)):
        with k.loop(rows - (height - 1), start=done.value, step=height) as top:
            offsets = [k.index(row * stride) for row in range(height)]
            for row, totals in enumerate(
                sum_tile(micro, Piece(a + top * stride, panel, depth), offsets, micro.vectors)
            ):
                for at, total in zip(range(0, micro.columns, lanes), totals, strict=True):
                    place = sums + top * micro.columns + (row * micro.columns + at)
                    place.store(
                        place.load(lanes).multiply_add((factors[0] + at).load(lanes), total) if faded else total
                    )
            done.value = top + height
    return k.code()


def streams_of(micro: Microkernel) -> int:
    """How many panels a single row can take at once, with the registers of a tile."""
    return min(STREAMS, micro.rows // micro.chain)


@cache
def row_routine(micro: Microkernel, stored: DType, at_once: int, parts: int) -> Code:
    """One row of `depth` words times `at_once` whole panels, each in `parts` equal parts of the depth.

    Memory sets the pace, and yields more to several streams at once.
    """
    k, width = Function(micro.isa), micro.columns
    a, depth, count = k.pointer_parameter(micro.word), k.integer_parameter(), k.integer_parameter()
    panels, sums, sums_step = k.pointer_parameter(stored), k.pointer_parameter(micro.sums), k.integer_parameter()
    taken = [(count - 1).at_most(panel) for panel in range(at_once)]  # spare ones repeat the last
    cells = [(panel, column) for panel in taken for column in range(0, width, micro.lanes)]
    totals = [[micro.start(k, 1, 1) for _ in cells] for _ in range(parts)]
    with k.loop(length := depth // parts) as p:
        for part, own in enumerate(totals):
            left = micro.load_left(a + part * length + p, 1)
            for (panel, column), total in zip(cells, own, strict=True):
                line = panels + (panel * depth + part * length) * width + p * width
                micro.add_lines(total, [left], [[(line + column).load(micro.lanes)]])
    for (panel, column), *ways in zip(cells, *totals, strict=True):
        (sums + (panel * sums_step + column)).store(_final(micro, ways)[0][0])
    return k.code()
