"""Consecutive kernels as one table, which one native call runs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fusile.ir.dims import Expr, Size, symbols
from fusile.ir.dtypes import INT64, Array
from fusile.ir.formulas import compile_formulas
from fusile.ir.module import Instruction
from fusile.targets.cpu.runtime.pool import STEP_ARGUMENTS, STEP_TASKS

_TOO_LARGE = 1 << 62
_PAGE = 4096  # threads' scratch memory lies apart by this, out of reach of each other's prefetchers


class Step(NamedTuple):
    instruction: Instruction
    kernel: str  # its name in the library
    tasks: Size
    scratch_bytes: Size
    tensors: tuple[tuple[int, Size], ...]  # a region and a byte offset for the result, and for each operand
    sizes: tuple[Size, ...]  # the arguments after the tensors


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
            arguments = [*(word for tensor in step.tensors for word in tensor), *step.sizes]
            self.starts.append(len(words))
            words += [STEP_ARGUMENTS + len(arguments), address, step.tasks, *arguments]
        scratch = {step.scratch_bytes for step in steps}
        formulas = list(dict.fromkeys(word for word in words if isinstance(word, Expr)))
        self.symbols = symbols(*formulas, *scratch)
        self._template = np.array([0 if isinstance(word, Expr) else word for word in words], INT64)
        self._formulas, self._count = compile_formulas([*formulas, *scratch]), len(formulas)
        index = {formula: at for at, formula in enumerate(formulas)}
        self._slots = np.array([slot for slot, word in enumerate(words) if isinstance(word, Expr)], INT64)
        self._sources = np.array([index[word] for word in words if isinstance(word, Expr)], INT64)
        self._task_slots = np.array(self.starts) + STEP_TASKS

    def table(self, sizes: Mapping[str, int]) -> Table:
        values, words = self._formulas(sizes), self._template.copy()
        if max(values) >= _TOO_LARGE:
            raise MemoryError(f"a size of {max(values)} is beyond any machine")
        words[self._slots] = np.array(values, INT64)[self._sources]
        scratch = math.ceil(max(values[self._count :]) / _PAGE) * _PAGE
        return Table(words, words.ctypes.data, len(self.steps), scratch, bool(words[self._task_slots].max() > 1))
