"""The register tile for integers, whose elements are words of several."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from fusile.ir.dtypes import INT32, UINT8
from fusile.targets.cpu.codegen.dots import WORD, Dot, add_dots, add_half_dots
from fusile.targets.cpu.codegen.function import Code, Function
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.kernel import CACHE_LINE
from fusile.targets.cpu.codegen.pointer import Pointer
from fusile.targets.cpu.codegen.tensor import Tensor
from fusile.targets.cpu.codegen.value import Operand, Value
from fusile.targets.cpu.microkernels.tile import Piece, tile_for

Adder = Callable[[Value, Sequence[tuple[Value, Value]]], Value]


@dataclass(frozen=True)
class Spills:
    """Extra lines of a panel, and for each the offset of its words in a row of the left matrix."""

    count: Operand
    offsets: Pointer
    lines: Pointer


@cache
def byte_routine(isa: Isa, chain: int) -> Code:
    """Without a dot product of its own, a processor needs half its registers for the steps of one."""
    rows = tile_for(isa, INT32).rows
    return _Strip(Function(isa), add_dots, chain, rows if Dot.of(isa) in (Dot.VNNI, Dot.ARM) else rows // 2).code()


@cache
def half_routine(isa: Isa) -> Code:
    return _Strip(Function(isa), add_half_dots, 1, tile_for(isa, INT32).rows).code()


def call_strip(
    routine: Code,
    piece: Piece,
    rows: Value,
    offsets: Tensor,
    sums: Tensor,
    adding: Operand = 0,
    spills: Spills | None = None,
) -> None:
    spills = spills or Spills(0, offsets.pointer, piece.panel)
    operands = piece.a, piece.panel, piece.depth, piece.taps, piece.tap_step, piece.ahead or piece.panel
    sums.kernel.invoke(
        routine, rows, offsets.pointer, sums.pointer, adding, *operands, spills.count, spills.offsets, spills.lines
    )


class _Strip:
    """Any number of rows times a `Piece` of one panel and its spills. The sums go to memory, or are added to it."""

    def __init__(self, k: Function, add: Adder, chain: int, height: int) -> None:
        self.k, self.add, self.chain, self.height, self.tile = k, add, chain, height, tile_for(k.isa, INT32)
        integer, pointer = k.integer_parameter, k.pointer_parameter
        self.rows, self.offsets, self.sums, self.adding = integer(), pointer(), pointer(INT32), integer()
        self.piece = Piece(pointer(INT32), pointer(INT32), integer(), integer(), integer())
        self.ahead = pointer(UINT8)
        self.spills = Spills(integer(), pointer(), pointer(INT32))
        tiles = ((self.rows + (self.height - 1)) // self.height).at_least(1)
        self.pace = ((tiles + (chain * WORD * self.tile.columns - 1)) // tiles).at_most(CACHE_LINE)
        self.fetched = k.var(0)

    def code(self) -> Code:
        k, rest = self.k, self.rows % self.height
        with k.loop(self.rows - rest, step=self.height) as row:
            self._write_tile(row, self.height)
        for height in range(1, self.height):
            with k.when(rest.equals(height)):
                self._write_tile(self.rows - rest, height)
        return k.code()

    def _write_tile(self, first: Value, height: int) -> None:
        k, piece, (lanes, width) = self.k, self.piece, (self.tile.lanes, self.tile.columns)
        rows, columns = [piece.a + self.offsets[first + row] for row in range(height)], range(0, width, lanes)
        totals = [[k.var(k.constant(0, INT32).splat(lanes)) for _ in columns] for _ in rows]
        cells = [
            (self.sums + first * width + (row * width + column), total)
            for row, sums in enumerate(totals)
            for column, total in zip(columns, sums, strict=True)
        ]

        def add_lines(offset: Value, lines: Pointer, count: int) -> None:
            right = [[(lines + (step * width + column)).load(lanes) for step in range(count)] for column in columns]
            for row, sums in zip(rows, totals, strict=True):
                left: Sequence[Value] = [(row + offset)[step] for step in range(count)]
                for words, total in zip(right, sums, strict=True):
                    total.value = self.add(total.value, list(zip(left, words, strict=True)))

        with k.when(self.adding > 0):
            for place, total in cells:
                total.value = place.load(lanes)
        depth = k.index(piece.depth)
        chained = depth - depth % self.chain
        with k.loop(piece.taps) as tap:
            offset, lines = tap * piece.tap_step, piece.panel + tap * depth * width
            with k.loop(chained, step=self.chain) as p:
                (self.ahead + self.fetched.value).prefetch()
                self.fetched.value += self.pace
                add_lines(offset + p, lines + p * width, self.chain)
            with k.loop(depth, start=chained) as p:
                add_lines(offset + p, lines + p * width, 1)
        with k.loop(self.spills.count) as spill:
            add_lines(self.spills.offsets[spill], self.spills.lines + spill * width, 1)
        for place, total in cells:
            place.store(total.value)
