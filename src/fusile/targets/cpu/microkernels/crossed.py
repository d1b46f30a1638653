"""Winograd's inner product, for cores whose adders work beside their multipliers.

    a0 * b0 + a1 * b1 = (a0 + b1) * (a1 + b0) - a0 * a1 - b0 * b1

The last two terms belong to a row alone and to a column alone, so two additions take the place of a multiplication.
The rounding stays small only while a and b are about equally large: see `ops/crossed.py` and `kernels/crossed.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from fusile.ir.dims import Size
from fusile.ir.dtypes import DType
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.microkernels.microkernel import Microkernel
from fusile.targets.cpu.microkernels.portable import MultiplyAdd


class _Streaming(MultiplyAdd):
    """For a tile or two of rows, which have to fetch all of the next piece between them."""

    eagerness = 2.6


@dataclass(frozen=True)
class CrossedSums(Microkernel):
    """Of three lines, the first two are crossed. That gives adders and multipliers equal work."""

    chain: int = 3

    name = "crossed_sums"

    @classmethod
    def tiles(cls, isa: Isa, dtype: DType) -> list[Self]:
        """A wider one would leave too few registers for three lines of the panel."""
        return [cls(isa, dtype, 8, 2)]

    @property
    def unroll(self) -> int:
        return self.chain

    @property
    def pace(self) -> float:
        return 0.73

    @property
    def plain(self) -> Microkernel:
        return _Streaming(self.isa, self.dtype, self.rows, self.vectors)

    def edge(self, columns: Size) -> int:
        return 0

    def add(self, total: Value, steps: Sequence[tuple[Value, Value]]) -> Value:
        *crossed, (a, b) = steps
        if not crossed:
            return a.multiply_add(b, total)
        (a0, b0), (a1, b1) = crossed
        # With the plain step between the sums and their product, LLVM keeps each total in one register.
        return (a0 + b1).multiply_add(a1 + b0, a.multiply_add(b, total))
