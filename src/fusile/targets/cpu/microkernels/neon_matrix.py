"""Arm's products of small matrices: two rows of two words, times two columns of two words."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from fusile.ir.dtypes import BFLOAT16, FLOAT32, INT8, INT32, UINT8, DType
from fusile.targets.cpu.codegen.function import Function
from fusile.targets.cpu.codegen.intrinsics import call_intrinsic
from fusile.targets.cpu.codegen.pointer import Pointer
from fusile.targets.cpu.codegen.value import Value, pack
from fusile.targets.cpu.microkernels.microkernel import Microkernel, Totals


@dataclass(frozen=True)
class _NeonMatrix(Microkernel):
    """A register holds a square of sums. Two lines are zipped in registers, so the panels are like any others."""

    chain: int = 2

    instruction: ClassVar[str]
    element: ClassVar[DType]
    unroll, pace = 2, 0.7

    def start(self, k: Function, rows: int, vectors: int) -> Totals:
        return super().start(k, (rows + 1) // 2, 2 * vectors)

    def load_left(self, words: Pointer, count: int) -> list[Value]:
        return [words.load(count)]

    def add_lines(self, totals: Totals, left: Iterable[Sequence[Value]], right: Sequence[Sequence[Value]]) -> None:
        """A lone line is followed by zeros, and a lone row is taken twice."""
        rows = [words if words.lanes == 2 else pack([words, words.like(0)]) for [words] in left]
        pairs = [rows[top].shuffle(range(4), rows[: top + 2][-1]) for top in range(0, len(rows), 2)]
        for vector, (first, *rest) in enumerate(right):
            for half in (0, 1):
                zipped = [2 * half + lane for lane in (0, 4, 1, 5)]
                columns = first.shuffle(zipped, rest[0] if rest else first.like(0).splat(4)).bitcast(self.element)
                for pair, squares in zip(pairs, totals, strict=True):
                    total, a = squares[2 * vector + half], pair.bitcast(self.element)
                    total.value = call_intrinsic(self.instruction, self.sums, 16, total.value, a, columns)

    def in_rows(self, totals: list[list[Value]]) -> list[list[Value]]:
        return [
            [a.shuffle(lanes, b) for a, b in zip(squares[::2], squares[1::2], strict=True)]
            for squares in totals
            for lanes in ((0, 1, 4, 5), (2, 3, 6, 7))
        ]


class NeonI8mm(_NeonMatrix):
    name, needs, types = "neon_i8mm", ("i8mm",), (UINT8, INT32)
    instruction, element = "aarch64.neon.usmmla.v4i32.v16i8", INT8


class NeonBf16(_NeonMatrix):
    """It takes subnormal numbers as zero, and rounds its sums to odd."""

    name, needs, types = "neon_bf16", ("bf16",), (BFLOAT16, FLOAT32)
    instruction, element = "aarch64.neon.bfmmla", BFLOAT16
