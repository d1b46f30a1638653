"""Consecutive kernels, which one graph can replay."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from fusile.ir.formulas import compile_formulas
from fusile.ir.module import Instruction
from fusile.ops.cache import Append, CacheFull
from fusile.ops.random import Random
from fusile.runtime.schedule import Location
from fusile.targets.gpu.kernels import writing
from fusile.targets.gpu.planning.plans import rounded_up


@dataclass(frozen=True, eq=False)
class KernelStep:
    instruction: Instruction
    problem: writing.Problem
    tensors: Sequence[Location]  # the results, and then the operands
    faults: int  # where its words of the mailbox begin


class KernelRun:
    def __init__(self, steps: Sequence[KernelStep]) -> None:
        self.steps = steps
        self.problems = list(dict.fromkeys(step.problem for step in steps))
        self.lookups = [step for step in steps if step.problem.writer.checks_indices]
        self.draws = {step: op for step in steps if isinstance(op := step.problem.op, Random)}
        varied = [problem for problem in self.problems if problem.symbols]
        self._extents = compile_formulas(list({size for problem in varied for size in problem.extents}))
        self._spans = compile_formulas(list({size for problem in varied for size in problem.spans}))
        ends = {
            (at.op.start + at.inputs[1].dims[at.op.axis], at.dims[at.op.axis])
            for at in (step.instruction for step in steps)
            if isinstance(at.op, Append)
        }
        self._needs, self._capacities = (compile_formulas([end[side] for end in ends]) for side in (0, 1))

    def bracket(self, sizes: Mapping[str, int]) -> Hashable:
        """All that the choice of its kernels depends on."""
        return *map(rounded_up, self._extents(sizes)), *[span >= writing.NARROW_INDICES for span in self._spans(sizes)]

    def check_room(self, sizes: Mapping[str, int]) -> None:
        for needed, capacity in zip(self._needs(sizes), self._capacities(sizes), strict=True):
            if needed > capacity:
                raise CacheFull(needed)
