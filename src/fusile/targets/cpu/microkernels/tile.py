"""The register tile: the innermost routine of every matrix product and convolution.

For the most part it is a function of its own, compiled once for each type, which leaves its sums in a small buffer.
That keeps each layer's kernel short. Where the depth is so small that the call would count, it is inlined.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from fusile.ir.dims import Size
from fusile.ir.dtypes import UINT8, DType
from fusile.targets.cpu.codegen.function import Code, Function
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.kernel import CACHE_LINE, Kernel
from fusile.targets.cpu.codegen.pointer import Pointer
from fusile.targets.cpu.codegen.tensor import Tensor
from fusile.targets.cpu.codegen.value import Operand, Value

UNROLL = 4
PREFETCHES = 2  # for each UNROLL steps
_SHALLOW = 384
_ROWS = 6  # each takes a general register for its address
STREAMS = _ROWS  # panels at once for a single row, which takes as many registers
NARROW_STREAMS = 3  # of quantized weights, whose zero points and scales need registers too
_MOST_SUMS = 12  # that fit the fewest registers; two FMA units with a latency of four need eight


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


def tile_for(isa: Isa, dtype: DType) -> Tile:
    """As many sums as leave registers for one row of the panel and one element of the left matrix."""
    vectors = 1 << ((isa.registers - 1) // (_ROWS + 1)).bit_length() - 1
    return Tile(_ROWS, vectors, isa.lanes(dtype))


@dataclass(frozen=True)
class Piece:
    """sum[r, c] = the sum over t and p of a[offset of r + t * tap_step + p] * panel[t * depth + p, c]

    Meanwhile, memory from `ahead` on is prefetched, in steps of `pace` bytes.
    """

    a: Pointer
    panel: Pointer
    depth: Operand
    taps: Operand = 1
    tap_step: Operand = 0
    ahead: Pointer | None = None
    pace: Operand = 0

    def shared_among(self, tiles: Value) -> Callable[[Value], "Piece"]:
        """For each of `tiles` tiles, this piece with its share of prefetching as much as the panel holds."""
        k = self.a.function
        if self.ahead is None:
            return lambda at: self
        ahead = self.ahead.cast(UINT8)
        per_prefetch = UNROLL * tile_for(k.isa, self.a.dtype).columns * self.panel.dtype.itemsize // PREFETCHES
        pace = ((tiles + (per_prefetch - 1)) // tiles.at_least(1)).at_most(CACHE_LINE)
        share = pace * (k.index(self.depth) * self.taps // UNROLL * PREFETCHES)
        return lambda at: replace(self, ahead=ahead + at * share, pace=pace)


def sum_tile(piece: Piece, offsets: Sequence[Value], vectors: int) -> list[list[Value]]:
    """The sums for the rows at these offsets, and the panel's first `vectors` vectors."""
    k = piece.a.function
    tile, depth = tile_for(k.isa, piece.a.dtype), k.index(piece.depth)
    # A small tile keeps several sets of sums, so that it does not wait for each addition.
    ways = min(UNROLL, max(1, _MOST_SUMS // (len(offsets) * vectors)))
    zero, fetched = k.constant(0, piece.a.dtype).splat(tile.lanes), k.var(0)
    totals = [[[k.var(zero) for _ in range(vectors)] for _ in offsets] for _ in range(ways)]
    with k.loop(piece.taps) as tap:
        left = [piece.a + (offset + tap * piece.tap_step) for offset in offsets]
        right, whole = piece.panel + tap * depth * tile.columns, depth - depth % UNROLL
        for start, stop, steps in ((k.index(0), whole, UNROLL), (whole, depth, 1)):
            with k.loop(stop, start=start, step=steps) as p:
                for _ in range(min(steps, PREFETCHES)):
                    if piece.ahead:
                        (piece.ahead + fetched.value).prefetch()
                        fetched.value += piece.pace
                for step in range(steps):
                    line = right + p * tile.columns + step * tile.columns
                    b = [(line + vector * tile.lanes).load(tile.lanes) for vector in range(vectors)]
                    for row, sums in zip(left, totals[step % ways], strict=True):
                        factor = (row + p)[step]
                        for vector, total in zip(b, sums, strict=True):
                            total.value = factor.multiply_add(vector, total.value)
    cells = (zip(*rows, strict=True) for rows in zip(*totals, strict=True))
    return [[sum((way.value for way in others), first.value) for first, *others in row] for row in cells]


@cache
def tile_routine(isa: Isa, dtype: DType, stored: DType) -> Code:
    """Sums one tile of any height into memory, or adds to it. The panel's elements are `stored` in that type."""
    tile, k = tile_for(isa, dtype), Function(isa)
    rows, offsets, sums, adding = (
        k.integer_parameter(),
        k.pointer_parameter(),
        k.pointer_parameter(dtype),
        k.integer_parameter(),
    )
    a, panel = k.pointer_parameter(dtype), k.pointer_parameter(stored)
    depth, taps, tap_step = k.integer_parameter(), k.integer_parameter(), k.integer_parameter()
    piece = Piece(a, panel, depth, taps, tap_step, k.pointer_parameter(UINT8), k.integer_parameter())
    for height in range(tile.rows, 0, -1):
        with k.when(rows.equals(height)):
            totals = [
                total for row in sum_tile(piece, [offsets[at] for at in range(height)], tile.vectors) for total in row
            ]
            places = [sums + at * tile.lanes for at in range(len(totals))]
            with k.when(adding > 0):
                for place, total in zip(places, totals, strict=True):
                    place.store(total + place.load(tile.lanes))
                k.finish_with()
            for place, total in zip(places, totals, strict=True):
                place.store(total)
            k.finish_with()
    return k.code()


@cache
def row_routine(isa: Isa, dtype: DType, stored: DType, parts: int) -> Code:
    """One row times a few whole panels, each in `parts` equal parts of the depth.

    Memory sets the pace, and yields more to several streams at once.
    """
    tile, k = tile_for(isa, dtype), Function(isa)
    a, depth, count = k.pointer_parameter(dtype), k.integer_parameter(), k.integer_parameter()
    panels, sums, sums_step = k.pointer_parameter(stored), k.pointer_parameter(dtype), k.integer_parameter()
    taken = [(count - 1).at_most(panel) for panel in range(STREAMS // parts)]  # spare ones repeat the last panel
    cells = [(panel, vector * tile.lanes) for panel in taken for vector in range(tile.vectors)]
    totals = [[k.var(k.constant(0, dtype).splat(tile.lanes)) for _ in cells] for _ in range(parts)]
    with k.loop(length := depth // parts) as p:
        for part, own in enumerate(totals):
            factor = (a + part * length)[p]
            for (panel, column), total in zip(cells, own, strict=True):
                line = panels + (panel * depth + part * length) * tile.columns + p * tile.columns
                total.value = factor.multiply_add((line + column).load(tile.lanes), total.value)
    for (panel, column), first, *others in zip(cells, *totals, strict=True):
        (sums + (panel * sums_step + column)).store(sum((other.value for other in others), first.value))
    return k.code()


def call_tile(k: Kernel, piece: Piece, rows: Value, offsets: Tensor, sums: Tensor, adding: Operand = 0) -> None:
    routine = tile_routine(k.isa, piece.a.dtype, piece.panel.dtype)
    operands = piece.a, piece.panel, piece.depth, piece.taps, piece.tap_step, piece.ahead or piece.panel, piece.pace
    k.invoke(routine, rows, offsets.pointer, sums.pointer, adding, *operands)


def is_shallow(depth: Size) -> bool:
    """Whether inlining the tile pays for the longer compile."""
    return isinstance(depth, int) and 0 < depth <= _SHALLOW
