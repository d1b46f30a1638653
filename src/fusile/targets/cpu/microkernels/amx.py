"""x86's matrix unit. Each of its eight registers holds 16 lines of 16 words, and only memory feeds them.

Its bfloat16 product takes subnormal numbers as zero.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar, Self

from fusile.ir.dtypes import BFLOAT16, FLOAT32, INT8, INT32, UINT8, DType
from fusile.targets.cpu.codegen.function import Function
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.pointer import Pointer
from fusile.targets.cpu.codegen.value import Operand, Value, pack
from fusile.targets.cpu.microkernels.microkernel import WORD, Microkernel

SIDE = 16  # of a register, in lines and in words
_SUMS, _LEFT, _RIGHT, _REGISTERS = 0, 4, 6, 8  # the first register for each role


def _emit(k: Function, instruction: str, *operands: int | Value | Pointer) -> None:
    """A plain number names a register."""
    k.call(f"llvm.x86.{instruction}", [k.constant(x, INT8) if isinstance(x, int) else x for x in operands])


class Amx(Microkernel):
    """A tile of two registers down, by one or two across. It has no `add`: `MatrixUnitProduct` drives it."""

    instruction: ClassVar[str]
    lines, pace = SIDE, 0.2

    @classmethod
    def tiles(cls, isa: Isa, dtype: DType) -> list[Self]:
        return [cls(isa, dtype, 2 * SIDE, vectors) for vectors in (2, 1) if isa.lanes(INT32) == SIDE]

    @contextmanager
    def configured(self, memory: Pointer) -> Iterator[None]:
        """The unit's state belongs to the thread, which may run any other library's code between two tasks.

        `memory` has room for a line of a register.
        """
        k = Function.of(memory)
        palette, widths, heights = [1], [SIDE * WORD, 0] * _REGISTERS, [SIDE] * _REGISTERS
        fields = [*palette, *[0] * 15, *widths, *[0] * 16, *heights, *[0] * 8]
        memory.cast(UINT8).store(pack([k.constant(byte, UINT8) for byte in fields]))
        _emit(k, "ldtilecfg", memory)
        yield
        _emit(k, "tilerelease")

    def _halves(self, rows: Value) -> Iterator[int]:
        """Those that hold any of so many rows, each under its condition."""
        yield 0
        with Function.of(rows).when(rows > SIDE):
            yield 1

    def clear(self, k: Function) -> None:
        for register in range(_SUMS, _LEFT):
            _emit(k, "tilezero", register)

    def add_square(self, rows: Value, left: Pointer, stride: Operand, right: Pointer, passing: bool) -> None:
        """For 16 lines of a panel. `stride` is in bytes. A `passing` left operand is kept from evicting the panel."""
        k = Function.of(rows)
        for half in self._halves(rows):
            load = "tileloaddt164" if passing else "tileloadd64"
            _emit(k, load, _LEFT + half, left.cast(UINT8) + k.index(stride) * (half * SIDE), k.index(stride))
            for vector in range(self.vectors):
                if half == 0:
                    _emit(k, "tileloadd64", _RIGHT + vector, right + vector * SIDE, k.index(self.columns * WORD))
                _emit(k, self.instruction, _SUMS + 2 * half + vector, _LEFT + half, _RIGHT + vector)

    def store(self, rows: Value, sums: Pointer) -> None:
        """A line for each row."""
        k = Function.of(rows)
        for half in self._halves(rows):
            for vector in range(self.vectors):
                corner = sums + (half * self.columns + vector) * SIDE
                _emit(k, "tilestored64", _SUMS + 2 * half + vector, corner, k.index(self.columns * WORD))


class AmxBf16(Amx):
    name, needs, types = "amx_bf16", ("amx-tile", "amx-bf16"), (BFLOAT16, FLOAT32)
    instruction = "tdpbf16ps"


class AmxInt8(Amx):
    name, needs, types = "amx_int8", ("amx-tile", "amx-int8"), (UINT8, INT32)
    instruction = "tdpbusd"
