"""Consecutive kernels, which one graph can replay."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fusile.ir.dims import Size, Symbol, symbols
from fusile.ir.formulas import compile_formulas
from fusile.ir.lazy import cached_property
from fusile.ir.module import Instruction
from fusile.ops.cache import Append
from fusile.runtime.schedule import Location
from fusile.targets.gpu.kernels.writing import Problem


@dataclass(frozen=True, eq=False)
class KernelStep:
    instruction: Instruction
    problem: Problem
    tensors: Sequence[Location]  # the result, and then the operands
    faults: int  # where its words of the mailbox begin


class KernelRun:
    def __init__(self, steps: Sequence[KernelStep]) -> None:
        self.steps = steps
        self.problems = list(dict.fromkeys(step.problem for step in steps))
        self.appends = [step.instruction for step in steps if isinstance(step.instruction.op, Append)]
        self.regions = list(dict.fromkeys(tensor.region for step in steps for tensor in step.tensors))
        self._offsets = list(dict.fromkeys(tensor.offset for step in steps for tensor in step.tensors))
        self._formulas = compile_formulas(self._offsets)

    @cached_property
    def symbols(self) -> Sequence[Symbol]:
        return list(symbols(*self._offsets).union(*(problem.symbols for problem in self.problems)))

    def offsets(self, sizes: Mapping[str, int]) -> dict[Size, int]:
        return dict(zip(self._offsets, self._formulas(sizes), strict=True))
