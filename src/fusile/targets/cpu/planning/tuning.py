"""Choosing plans by timing them. The winners are remembered on disk, a small file each."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fusile.ir.builtins import Literal
from fusile.ir.dims import Dim
from fusile.ir.module import Instruction, Module
from fusile.ops.views import Transpose
from fusile.passes.quantize.quantized_operands import constant_of
from fusile.progress import report
from fusile.runtime.blocks import aligned_bytes
from fusile.runtime.executable import Executable
from fusile.storage.winners import Contest
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.planning.plans import Plan

_ROUNDS = 7
_EVICTING_BYTES = 64 << 20


@dataclass
class Tuner:
    compile_with: Callable[[Plan, Module], Executable]
    isa: Isa
    threads: int

    def __call__(self, at: Instruction, plans: list[Plan]) -> Plan:
        trial = _alone(at)
        contest = Contest((self.isa, self.threads, str(trial)), plans)
        if winner := contest.winner():
            return winner
        report(f"tuning {at.describe()}")
        return contest.decide(self._time(trial, plans))

    def _time(self, trial: Module, plans: list[Plan]) -> list[float]:
        """The plans take turns, each with its weights out of cache, as they are in a whole model."""
        launches = [self.compile_with(plan, trial.copy()).bind({}) for plan in plans]
        arguments = [at.shape.empty() for at in trial.parameters.values()]
        other_layers = aligned_bytes(_EVICTING_BYTES)
        samples: list[list[float]] = [[] for _ in plans]
        for _ in range(_ROUNDS):
            for launch, taken in zip(launches, samples, strict=True):
                other_layers[::64] += 1
                for argument in arguments:
                    argument[...] = 1
                began = time.perf_counter()
                launch(arguments)
                taken.append(time.perf_counter() - began)
        return [float(np.median(taken)) for taken in samples]


def _alone(at: Instruction) -> Module:
    """The instruction as a module of its own, at typical sizes and with an open batch taken as one."""
    symbols = at.op.symbols.union(*(shape.symbols for shape in at.input_shapes))
    sizes = {symbol.name: symbol.typical for symbol in symbols}
    if isinstance(batch := at.dims[0], Dim) and at.shape.rank > 2 and not batch.optimals:
        sizes[batch.name] = 1
    module = Module()
    shapes = (shape.substituted(sizes) for shape in at.input_shapes)
    operands = [
        module.insert(Literal(data)())
        if (data := constant_of(x)) is not None
        else module.add_parameter(f"p{index}", shape if shape.packed else shape.as_standard())
        for index, (x, shape) in enumerate(zip(at.inputs, shapes, strict=True))
    ]
    result = module.add_instruction(at.op.substituted(sizes), *operands)
    module.add_instruction(Transpose(result.shape.order), result)  # standard as it lies, so that no copy is timed
    return module
