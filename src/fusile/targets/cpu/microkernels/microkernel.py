"""What the innermost loop of a product needs to know of an instruction set."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import ceil
from typing import ClassVar, Self

from fusile.ir.dims import Size
from fusile.ir.dtypes import INT32, DType
from fusile.targets.cpu.codegen.function import Function, Variable
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.pointer import Pointer
from fusile.targets.cpu.codegen.value import Value

WORD = 4  # bytes
UNROLL = 4  # lines. No microkernel takes more in one round of its loop

Totals = list[list[Variable]]

_WIDE_ROWS = 6  # of the tile for wide products
_MOST_ROWS = 8  # each takes a general register for its address
_LOAD_SHARE = 0.1  # of a multiplication's time, which a load takes even where there is room for it
_EDGE_GAIN = 0.03  # the least share of a product's time that is worth compiling another routine


@dataclass(frozen=True)
class Microkernel:
    """A tile of `rows` by `vectors` sums in registers, and the instructions that add to it.

    Both operands are read in words: as many consecutive elements along the depth as fill one lane of a sum. The left
    matrix is read where it lies. The right one is packed in panels, whose lines hold a word for each column.
    """

    isa: Isa
    dtype: DType  # of the left matrix
    rows: int
    vectors: int
    chain: int = 1  # the lines that `add_lines` takes at once

    name: ClassVar[str]
    needs: ClassVar[tuple[str, ...]] = ()  # features, by LLVM's names
    types: ClassVar[tuple[DType, DType] | None] = None  # what it multiplies and sums, unless that is any one type
    centre: ClassVar[int] = 0  # what it takes off each element on the left
    saturates: ClassVar[bool] = False  # whether half of each word is summed in 16 bits first
    lines: ClassVar[int] = 1  # it reads a multiple of so many from a panel
    eagerness: ClassVar[float] = 1  # in prefetching the next piece of a panel
    row_share: ClassVar[int] = 1  # the registers of how many rows one row needs, with its intermediate results

    @classmethod
    def tiles(cls, isa: Isa, dtype: DType) -> list[Self]:
        """The first is for wide products. Each leaves registers for a line of the panel and a word of the left."""
        widest = 1 << ((isa.registers - 1) // (_WIDE_ROWS + 1)).bit_length() - 1
        return [
            cls(isa, dtype, min((isa.registers - 1) // vectors - 1, _MOST_ROWS) // cls.row_share, vectors)
            for vectors in dict.fromkeys([widest, 3, 2, 1])
        ]

    @property
    def sums(self) -> DType:
        return self.types[1] if self.types else self.dtype

    @property
    def per_word(self) -> int:
        return self.sums.itemsize // self.dtype.itemsize

    @property
    def word(self) -> DType:
        return self.dtype if self.per_word == 1 else INT32

    @property
    def lanes(self) -> int:
        return self.isa.lanes(self.sums)

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def unroll(self) -> int:
        return UNROLL

    @property
    def pace(self) -> float:
        """The time for a vector of words, in that of a multiply-add."""
        return 1

    @property
    def plain(self) -> "Microkernel":
        """One that reads the same panels, and whose sums need no correction."""
        return self

    def cost(self, columns: int, edge: int = 0) -> float:
        """The time for one row and one line of all panels, in that of one lane's multiply-add.

        Of the last panel, only `edge` vectors are multiplied, if that is given.
        """

        def of_panel(vectors: int) -> float:
            loads = self.rows + vectors  # a core starts as many of these in a cycle as it does multiplications
            return (max(self.pace * self.rows * vectors, loads) + _LOAD_SHARE * loads) / self.rows * self.lanes

        return (max(ceil(columns / self.columns), 1) - 1) * of_panel(self.vectors) + of_panel(edge or self.vectors)

    def edge(self, columns: Size) -> int:
        """How many vectors a routine for a narrow last panel takes, or 0 if none would pay."""
        if not isinstance(columns, int):
            return self.vectors // 2 if self.vectors > 2 else 0
        vectors = ceil(columns % self.columns / self.lanes)
        return vectors if self.cost(columns, vectors) < (1 - _EDGE_GAIN) * self.cost(columns) else 0

    def add(self, total: Value, steps: Sequence[tuple[Value, Value]]) -> Value:
        """`total` plus, lane by lane, the dot product of each step's left and right words."""
        raise NotImplementedError

    def start(self, k: Function, rows: int, vectors: int) -> Totals:
        return [[k.var(k.constant(0, self.sums).splat(self.lanes)) for _ in range(vectors)] for _ in range(rows)]

    def load_left(self, words: Pointer, count: int) -> list[Value]:
        return [words[step] for step in range(count)]

    def add_lines(self, totals: Totals, left: Iterable[Sequence[Value]], right: Sequence[Sequence[Value]]) -> None:
        """For one line or a chain of them. `left` has their words for each row, and `right` for each vector."""
        for words, row in zip(left, totals, strict=True):
            spread = [word.splat(self.lanes) for word in words]
            for lines, total in zip(right, row, strict=True):
                total.value = self.add(total.value, list(zip(spread, lines, strict=True)))

    def in_rows(self, totals: list[list[Value]]) -> list[list[Value]]:
        """The final values of what `start` gave, with a column in each lane. There may be a row to spare."""
        return totals
