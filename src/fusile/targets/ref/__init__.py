"""The oracle: NumPy evaluates the program as it was imported or built."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fusile.ir.evaluate import evaluate
from fusile.ir.module import Instruction, Module
from fusile.passes.runner import Pass
from fusile.runtime.executable import BoundCall, Destinations, Event, Tracer
from fusile.targets import Options


@dataclass
class Interpreter:
    module: Module
    schedule = None

    @property
    def host_steps(self) -> list[str]:
        return list(dict.fromkeys(at.describe() for at in self.module if at.op.pure and at.inputs and not at.viewed))

    def bind(self, sizes: Mapping[str, int]) -> BoundCall:
        return partial(self._run, sizes)

    def _run(
        self,
        sizes: Mapping[str, int],
        arguments: Sequence[Any],
        tracer: Tracer | None = None,
        into: Destinations | None = None,
    ) -> list[Any]:
        began = time.perf_counter()

        def observe(at: Instruction, value: Any, known: Mapping[str, int]) -> None:
            nonlocal began
            if tracer and at.inputs and not at.viewed:
                tracer(Event(at, known, time.perf_counter() - began, lambda: value))
            began = time.perf_counter()

        return evaluate(self.module, arguments, sizes, observe)


@dataclass
class Target:
    options: Options
    intake = None

    def measure_limits(self) -> None:
        return None

    def passes(self) -> list[Pass]:
        return self.options.precision_passes()

    def passes_for(self, module: Module) -> list[Pass]:
        return self.passes()

    def load(self, module: Module) -> Interpreter:
        return Interpreter(module)
