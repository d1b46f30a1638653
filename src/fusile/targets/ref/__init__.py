"""The oracle: NumPy evaluates the program as it was imported or built."""

from collections.abc import Mapping
from dataclasses import dataclass

from fusile.ir.evaluate import evaluate
from fusile.ir.module import Module
from fusile.passes.runner import Pass
from fusile.runtime.executable import Launch
from fusile.targets import Options


@dataclass
class Interpreter:
    module: Module

    @property
    def host_steps(self) -> list[str]:
        return list(dict.fromkeys(at.describe() for at in self.module if at.op.pure and at.inputs and not at.viewed))

    def bind(self, sizes: Mapping[str, int]) -> Launch:
        return lambda arguments: evaluate(self.module, arguments, sizes)


@dataclass
class Target:
    options: Options

    def passes(self) -> list[Pass]:
        return []

    def load(self, module: Module) -> Interpreter:
        return Interpreter(module)
