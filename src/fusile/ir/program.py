"""The unit that users build, compare and compile."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fusile.errors import FusileError
from fusile.ir.builtins import Buffer
from fusile.ir.evaluate import evaluate
from fusile.ir.inputs import TensorInfo, checked_inputs
from fusile.ir.module import Module
from fusile.ir.parser import parse_module
from fusile.ir.printer import format_module


class Program:
    """A main module, together with the sub-modules that its operators hold."""

    def __init__(self, main: Module | None = None) -> None:
        self.main = Module() if main is None else main
        self.output_names: list[str] = []

    @staticmethod
    def from_text(text: str) -> Program:
        return Program(parse_module(text))

    def to_text(self) -> str:
        """The text form in full. `str(program)` leaves out the contents of large literals."""
        return format_module(self.main, full=True)

    @property
    def inputs(self) -> list[TensorInfo]:
        return [TensorInfo(name, parameter.shape) for name, parameter in self.main.parameters.items()]

    @property
    def outputs(self) -> list[TensorInfo]:
        results = self.main.results
        names = self.output_names if len(self.output_names) == len(results) else None
        return [
            TensorInfo(names[index] if names else f"output_{index}", result.shape.as_standard())
            for index, result in enumerate(results)
        ]

    def evaluate(self, inputs: Mapping[str, Any] | None = None) -> list[Any]:
        """Runs the program as it stands, in NumPy."""
        self.check_sizes()
        return evaluate(self.main, checked_inputs(self.inputs, inputs or {}))

    def check_sizes(self) -> None:
        """Each symbol must get its value from an input, or from an instruction that finds it in data."""
        known = {symbol.name for _, shape in self.inputs for symbol in shape.symbols}
        for at in self.main:
            known.update(dim.name for dim in at.op.binds)
            used = at.op.symbols if isinstance(at.op, Buffer) else at.shape.symbols  # a buffer's place counts too
            if at.shape.is_numeric and (unknown := {symbol.name for symbol in used} - known):
                raise FusileError(
                    f"{at.describe()}: no input gives the size {min(unknown) or '?'} in {at.shape}. "
                    "Use a named Dim that an input has too."
                )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.main == other.main

    def __str__(self) -> str:
        return str(self.main)
