"""Python's part of a call: the host calls, the wording of errors, and the results that have to be copied."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from fusile.errors import FusileError
from fusile.ir.builtins import Element
from fusile.ir.dims import value_of
from fusile.ir.evaluate import compute
from fusile.ir.guards import WrongGuess
from fusile.ir.module import Instruction, Module
from fusile.ir.op import Transfer
from fusile.ir.shape import Shape
from fusile.ops.control import Control
from fusile.ops.custom import Custom
from fusile.ops.memory import unwrapped
from fusile.ops.sizes import Inspection
from fusile.runtime.bodies import Body
from fusile.runtime.schedule import Check, HostCall, Launch, Location, Schedule, host_calls

Sizes = Mapping[str, int]
View = Callable[[Location, Shape, Sizes], Any]
"""The array at a location. It lasts only until the call goes on."""


def without_kernels(schedule: Schedule) -> list[Instruction]:
    exempt = Element | Inspection | Control | Custom | Transfer
    return [at for at, *_ in host_calls(schedule) if not isinstance(unwrapped(at.op), exempt)]


def host_steps_of(schedule: Schedule, bodies: Iterable[Body]) -> list[str]:
    """The nodes that NumPy computes, for want of a kernel."""
    inner = (step for body in bodies for step in body.executable.host_steps)
    return list(dict.fromkeys([*(at.describe() for at in without_kernels(schedule)), *inner]))


class Host:
    def __init__(
        self,
        view: View,
        bodies: Mapping[int, Body],
        values: dict[Instruction, Any],
        fetched: Callable[[Any], Any] = lambda value: value,
    ) -> None:
        """`bodies` go by the identity of their modules. `values` begin as the parameters', and may need fetching."""
        self._view, self._bodies, self.values, self._fetched = view, bodies, values, fetched

    def value(self, at: Instruction, location: Location | None, sizes: Sizes) -> Any:
        if location is not None:
            return self._view(location, at.shape, sizes)
        views = []
        while at not in self.values and (parent := at.aliased):
            views += [at] * (at.viewed is parent)
            at = parent
        value = self._fetched(self.values[at]) if at in self.values else at.op.evaluate()
        for view in reversed(views):
            value = np.asarray(view.op.substituted(sizes).evaluate(value))
        return value

    def call(self, step: HostCall | Launch, sizes: dict[str, int]) -> Any:
        """Adds to `sizes` the symbols that the instruction binds."""
        at = step.instruction
        operands = [self.value(*pair, sizes) for pair in zip(at.inputs, step.operands, strict=True)]
        given = operands
        if isinstance(unwrapped(at.op), Custom):  # the user's code may keep an array
            given = [x if location is None else x.copy() for x, location in zip(operands, step.operands, strict=True)]

        def call_body(body: Module, arguments: Sequence[Any]) -> list[Any]:
            return self._bodies[id(body)](arguments, sizes)

        result = compute(at, given, sizes, call_body)
        if (target := at.op.writes_into) is not None and given[target] is not operands[target]:
            operands[target][...] = result
        return result

    def explain(self, step: Check | Launch, sizes: dict[str, int]) -> NoReturn:
        """Raises the error that a step has found."""
        if again := step if isinstance(step, Launch) else step.inspection:
            self.call(again, sizes)
        if isinstance(step, Check):
            if step.shown:
                shown = sorted([value_of(size, sizes) for size in dims] for dims in step.shown)
                raise FusileError(f"{step.guard.source}: {step.guard.complaint.format(*shown)}.")
            step.guard.check(sizes)
        raise AssertionError(f"A step failed where NumPy does not: {step}")


def suspect(wrong: WrongGuess, around: Iterable[Instruction]) -> None:
    """For a guess that failed within these loops and branches."""
    for at in around:
        assert isinstance(at.op, Control)
        at.op.join_suspects(wrong)
