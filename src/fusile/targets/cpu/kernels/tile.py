"""The register tile: the innermost routine of every matrix product and convolution.

It is a function of its own, compiled once for each type, and leaves its sums in a small buffer that stays in the
first-level cache. That costs a few percent at most, and keeps each layer's kernel, with its epilogue, short.
"""

from dataclasses import dataclass
from functools import cache

from fusile.ir.dims import Size
from fusile.ir.dtypes import UINT8, DType
from fusile.targets.cpu.codegen.function import Code, Function
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.kernel import CACHE_LINE, Kernel
from fusile.targets.cpu.codegen.memory import Pointer
from fusile.targets.cpu.codegen.tensor import Tensor
from fusile.targets.cpu.codegen.value import Operand, Value

_ROWS = 6  # each takes a general register for its address
UNROLL = 4
PREFETCHES = 2  # for each UNROLL steps
_BUSY_SUMS = 8  # independent sums that two FMA units with a latency of four need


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


@cache
def tile_routine(isa: Isa, dtype: DType, stored: DType) -> Code:
    """sums[r, c] (+)= sum over t and p of a[offsets[r] + t * tap_step + p] * panel[t * depth + p, c]

    The panel's elements are `stored` in memory. Meanwhile, memory from `ahead` on is prefetched, in steps of
    `pace` bytes.
    """
    tile, k = tile_for(isa, dtype), Function(isa)
    rows, a, offsets = k.integer_parameter(), k.pointer_parameter(dtype), k.pointer_parameter()
    taps, tap_step, depth = k.integer_parameter(), k.integer_parameter(), k.integer_parameter()
    panel, sums, adding = k.pointer_parameter(stored), k.pointer_parameter(dtype), k.integer_parameter()
    ahead, pace = k.pointer_parameter(UINT8), k.integer_parameter()

    def write(height: int) -> None:
        # A low tile keeps several sets of sums, so that it does not wait for each addition.
        ways = min(UNROLL, max(1, _BUSY_SUMS // (height * tile.vectors)))
        cells = [(row, vector * tile.lanes) for row in range(height) for vector in range(tile.vectors)]
        totals = [{cell: k.var(k.constant(0, dtype).splat(tile.lanes)) for cell in cells} for _ in range(ways)]
        fetched = k.var(0)
        with k.loop(taps) as tap:
            left = [a + (offsets[row] + tap * tap_step) for row in range(height)]
            right = panel + tap * depth * tile.columns
            whole = depth - depth % UNROLL
            for start, stop, steps in ((0, whole, UNROLL), (whole, depth, 1)):
                with k.loop(stop, start=start, step=steps) as p:
                    for _ in range(min(steps, PREFETCHES)):
                        (ahead + fetched.value).prefetch()
                        fetched.value += pace
                    for step in range(steps):
                        line = right + p * tile.columns + step * tile.columns
                        b = {column: (line + column).load(tile.lanes) for _, column in cells[: tile.vectors]}
                        factors = [(row + p)[step] for row in left]
                        for (row, column), total in totals[step % ways].items():
                            total.value = factors[row].multiply_add(b[column], total.value)
        places = {(row, column): sums + (row * tile.columns + column) for row, column in cells}
        for cell in cells:
            for other in totals[1:]:
                totals[0][cell].value += other[cell].value
        with k.when(adding > 0):
            for cell, place in places.items():
                totals[0][cell].value += place.load(tile.lanes)
        for cell, place in places.items():
            place.store(totals[0][cell].value)
        k.finish_with()

    for height in range(tile.rows, 0, -1):
        with k.when(rows.equals(height)):
            write(height)
    return k.code()


def multiply_rows(
    k: Kernel,
    a: Pointer,
    offsets: Tensor,
    rows: Value,
    panel: Pointer,
    sums: Tensor,
    depth: Operand,
    *,
    taps: tuple[Size, Size] = (1, 0),
    adding: Operand = 0,
    ahead: Pointer | None = None,
) -> None:
    """Runs the tile down `rows` rows of one panel. Between them, the calls prefetch as much again from `ahead`."""
    tile = tile_for(k.isa, a.dtype)
    tiles = (rows + (tile.rows - 1)) // tile.rows
    per_prefetch = UNROLL * tile.columns * panel.dtype.itemsize // PREFETCHES
    pace = k.index(0) if ahead is None else ((tiles + (per_prefetch - 1)) // tiles).at_most(CACHE_LINE)
    share = pace * (k.index(depth) * taps[0] // UNROLL * PREFETCHES)
    with k.loop(tiles) as at:
        row = at * tile.rows
        k.invoke(
            tile_routine(k.isa, a.dtype, panel.dtype),
            *((rows - row).at_most(tile.rows), a, offsets.at(row).pointer, *taps, depth),
            *(panel, sums.at(row).pointer, adding, (ahead or panel).cast(UINT8) + at * share, pace),
        )
