"""Consecutive kernels as one table, which one native call runs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fusile.ir.dims import Expr, Size, symbols, value_of
from fusile.ir.dtypes import INT64, Array
from fusile.ir.module import Instruction
from fusile.targets.cpu.compiler import CompiledKernel
from fusile.targets.cpu.pool import STEP_ARGUMENTS, STEP_TASKS

_PAGE = 4096  # threads' scratch memory lies apart by this, out of reach of each other's prefetchers


@dataclass(frozen=True)
class Step:
    instruction: Instruction
    kernel: CompiledKernel
    tensors: Sequence[tuple[int, Size]]  # a region and a byte offset for the result, and for each operand


@dataclass(frozen=True)
class Table:
    """The steps at given sizes."""

    words: Array
    address: int
    count: int
    scratch_bytes: int
    parallel: bool


class NativeRun:
    def __init__(self, steps: Sequence[Step], addresses: Sequence[int]) -> None:
        self.steps = steps
        words: list[Size] = []
        self.starts: list[int] = []
        for step, address in zip(steps, addresses, strict=True):
            arguments = [*(word for tensor in step.tensors for word in tensor), *step.kernel.sizes]
            self.starts.append(len(words))
            words += [STEP_ARGUMENTS + len(arguments), address, step.kernel.tasks, *arguments]
        self._scratch = list({step.kernel.scratch_bytes for step in steps})
        self._template = np.array([0 if isinstance(word, Expr) else word for word in words], INT64)
        self._formulas: dict[Expr, list[int]] = {}
        for slot, word in enumerate(words):
            if isinstance(word, Expr):
                self._formulas.setdefault(word, []).append(slot)
        self.symbols = symbols(*self._formulas, *self._scratch)

    def table(self, sizes: Mapping[str, int]) -> Table:
        words = self._template.copy()
        for formula, slots in self._formulas.items():
            words[slots] = value_of(formula, sizes)
        scratch = math.ceil(max(value_of(size, sizes) for size in self._scratch) / _PAGE) * _PAGE
        return Table(
            words, words.ctypes.data, len(self.steps), scratch, bool(words[STEP_TASKS:][self.starts].max() > 1)
        )
