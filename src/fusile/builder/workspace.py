"""The module that is being built, and what is known of the call that it is built for."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fusile.builder.limits import NodeCounter, OverLimit
from fusile.builder.value import Value
from fusile.errors import FusileError
from fusile.ir.dtypes import Array
from fusile.ir.evaluate import evaluate, evaluate_constant
from fusile.ir.guards import NeedsExample, WrongGuess
from fusile.ir.inputs import TensorInfo, bind_sizes
from fusile.ir.module import Instruction, Module, Origin
from fusile.ir.program import Program
from fusile.ir.shape import Dims

INTERRUPTIONS = (NeedsExample, WrongGuess, OverLimit)
"""Errors that end an import at once, and that no importer may catch."""


@dataclass
class Attempt:
    """What all modules of one import share."""

    signature: Sequence[TensorInfo]
    pinned: Mapping[str, int]
    example: Sequence[Any] | None
    cautious: bool = False  # makes no guess that it can do without
    guessed: bool = False
    answers: dict[Hashable, Array] = field(default_factory=dict)  # that `peek` gave
    imported: NodeCounter = field(default_factory=NodeCounter)


@dataclass
class Workspace:
    attempt: Attempt
    module: Module = field(default_factory=Module)
    outermost: bool = False
    read_sizes: dict[Hashable, Dims] = field(default_factory=dict)

    def finish(self, results: Sequence[Value]) -> None:
        self.module.add_return([self.module.insert(result.instruction) for result in results])
        self.module.remove_unread()

    def input_sizes(self, asker: Origin) -> Mapping[str, int]:
        """The values that the inputs' symbols have in the present call."""
        if self.attempt.example is None:
            raise NeedsExample(f"{asker} needs sizes that are known only in a call.")
        sizes: dict[str, int] = {}
        bind_sizes(self.attempt.signature, self.attempt.example, sizes)
        return sizes

    def peek(self, instruction: Instruction, question: Hashable) -> tuple[Array, bool]:
        """The instruction's value, and whether another call may give another.

        Inside a body it is a guess: the answer that the same `question` got in a step that was inlined.
        """
        answers, example = self.attempt.answers, self.attempt.example
        if (data := evaluate_constant(instruction)) is not None:
            return data, False
        if not self.outermost:
            if question in answers:
                return answers[question], True
            raise FusileError("a value that decides a rank or an axis is known only while a subgraph runs")
        if example is None:
            raise NeedsExample(f"{instruction.describe()} decides a rank or an axis, but is known only in a call.")
        seen: dict[bool, Any] = {}
        evaluate(self.module, example, observe=lambda at, value, _: seen.setdefault(at is instruction, value))
        answers[question] = np.array(seen[True])
        return answers[question], True


def build_program(
    build: Callable[[Workspace, list[Value]], Sequence[Value]],
    inputs: Sequence[TensorInfo],
    pinned: Mapping[str, int],
    example: Sequence[Any] | None,
) -> Program:
    """The program whose results `build` makes of its inputs. If that fails after a guess, it tries again without.

    `pinned` fixes sizes that depend on data. `example` holds one call's inputs, for values that decide a rank or
    an axis; without it, such a value raises NeedsExample.
    """

    def built(attempt: Attempt) -> Program:
        program = Program()
        workspace = Workspace(attempt, program.main, outermost=True)
        workspace.finish(build(workspace, [Value(program.main.add_parameter(*each)) for each in inputs]))
        return program

    try:
        return built(first := Attempt(inputs, pinned, example))
    except INTERRUPTIONS:
        raise
    except FusileError as error:
        if not first.guessed:
            raise
        plainest = error  # its formulas are the shorter ones
    try:
        return built(Attempt(inputs, pinned, example, cautious=True))
    except INTERRUPTIONS:
        raise
    except FusileError:
        raise plainest from plainest.__cause__
