"""Branches and loops. A body reads its parameters, and the symbols of the modules around it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np

from fusile.errors import FusileError, OperandError
from fusile.ir.builtins import Parameter
from fusile.ir.control_op import Call, ControlOp
from fusile.ir.dims import Size
from fusile.ir.dtypes import INT64, Array
from fusile.ir.guards import Guard, WrongGuess
from fusile.ir.module import Instruction, Module
from fusile.ir.op import Op
from fusile.ir.shape import Shape
from fusile.ops.declared import Declared

T = TypeVar("T")

_LAST_RESORT = 2  # the engine fixes the suspects whose size is 0 or 1 before all others


@dataclass(frozen=True, kw_only=True)
class Control(Declared, ControlOp):
    """If a guess fails inside a body, `label` joins the suspects. A variant that fixes it inlines the body."""

    label: str = ""
    pure = False  # a body may draw random numbers

    @property
    def modules(self) -> tuple[Module, ...]:
        return tuple(value for value in self.attributes.values() if isinstance(value, Module))

    def execute(self, call: Call, *inputs: Any, **_: Any) -> tuple[Any, ...]:
        try:
            return tuple(self.run(partial(_checked_call, call), *inputs))
        except WrongGuess as wrong:
            self.join_suspects(wrong)
            raise

    def join_suspects(self, wrong: WrongGuess) -> None:
        if self.label:
            wrong.suspects[self.label] = _LAST_RESORT

    def accepts(self, *inputs: Shape) -> bool:
        """A body reads its operands where they lie."""
        return all(shape.standard for shape in inputs)

    def passed(self, operands: Sequence[T]) -> Sequence[T]:
        """For each parameter of each body, the operand that it is, begins as, or comes from."""
        return operands

    def with_bodies(self, change: Callable[[Module], Module]) -> Self:
        changes: dict[str, Any] = {
            key: change(body) for key, body in self.attributes.items() if isinstance(body, Module)
        }
        return replace(self, **changes)

    def run(self, call: Call, *inputs: Any, **_: Any) -> Sequence[Any]:
        raise NotImplementedError

    def substituted(self, values: Mapping[str, Size]) -> Self:
        """Sizes that a body cannot take are an error only when that body runs."""
        values = {name: size for name, size in values.items() if all(name != dim.name for dim in self.found)}
        return replace(self.with_bodies(partial(_specialized, values=values)), result=self.result.substituted(values))


def _checked_call(call: Call, body: Module, operands: Sequence[Any]) -> list[Any]:
    """A target compares the sizes, but its kernels would read an operand of another type as it lies."""
    for parameter, value in zip(body.parameters.values(), operands, strict=True):
        if (
            type(shape := parameter.shape) is Shape
            and shape.is_numeric
            and getattr(value, "dtype", shape.dtype) != shape.dtype
        ):
            raise TypeError(f"its body takes {shape}, not {value.dtype}")
    return call(body, operands)


@dataclass(frozen=True)
class Fail(Op, name="fail"):
    """Stands for a body that is invalid at the sizes which it was specialized for."""

    message: str
    pure = False

    def infer(self) -> Shape:
        return Shape(INT64)

    def evaluate(self) -> Array:
        raise WrongGuess(self.message)

    @property
    def essential(self) -> bool:
        return True


def _specialized(body: Module, values: Mapping[str, Size]) -> Module:
    if not any(symbol.name in values for symbol in body.symbols):
        return body
    try:
        return body.substituted(values)
    except FusileError as error:
        failing = Module()
        for name, parameter in body.parameters.items():
            failing.insert(Parameter(name, parameter.shape.substituted(values))())
        failing.add_return([failing.add_instruction(Fail(str(error)))])
        return failing


@dataclass(frozen=True)
class Branch(Control, name="branch"):
    """`branch(condition, *operands of then, *operands of otherwise)`"""

    then: Module
    otherwise: Module

    def passed(self, operands: Sequence[T]) -> Sequence[T]:
        return operands[1:]

    def run(self, call: Call, condition: Array, *operands: Any) -> Sequence[Any]:
        split = len(self.then.parameters)
        return call(self.then, operands[:split]) if condition else call(self.otherwise, operands[split:])


@dataclass(frozen=True)
class Iteration(Control):
    """The body's results are the `carried` values for the next step, and then rows for the `stacked` results.

    A stacked result has an operand too: the rows that come first. It gives the shape when no step is taken.
    """

    body: Module
    carried: int = 0
    stacked: int = 0

    def split(self, operands: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        """The carried operands, the first rows, and the rest."""
        end = self.carried + self.stacked
        return operands[: self.carried], operands[self.carried : end], operands[end:]

    def passed(self, operands: Sequence[T]) -> Sequence[T]:
        carried, _, rest = self.split(operands)
        return [*carried, *rest]

    def _stacks(self, starts: Sequence[Array], steps: Sequence[Sequence[Array]], operand: int) -> Iterator[Array]:
        """`operand` is the place of the first of `starts`."""
        for index, start in enumerate(starts):
            rows = [*start, *(step[index] for step in steps)]
            if len(shapes := {np.shape(row) for row in rows}) > 1:
                first, second = sorted(map(list, shapes))[:2]
                raise OperandError(f"its steps give rows of two shapes, {first} and {second}", operand + index)
            yield np.array(rows, start.dtype) if rows else start


@dataclass(frozen=True)
class Loop(Iteration, name="loop"):
    """`loop(limit, proceed, *carried, *first rows, *captured)`: counts from `first` up to `limit`, while `proceed`.

    The body maps `(count, *carried, *captured)` to `(proceed, *carried, *rows)`. For the carried sequences at the
    places in `appends`, it gives just the item to add.
    """

    first: int = 0
    appends: tuple[int, ...] = ()

    def passed(self, operands: Sequence[T]) -> Sequence[T]:
        return [operands[0], *super().passed(operands[2:])]

    def run(self, call: Call, limit: Array, proceed: Array, *operands: Any) -> Sequence[Any]:
        carried, starts, captured = self.split(operands)
        steps: list[Sequence[Array]] = []
        for count in range(self.first, int(limit)):
            if not proceed:
                break
            proceed, *results = call(self.body, [np.array(count, INT64), *carried, *captured])
            for place in self.appends:
                results[place] = [*carried[place], results[place]]
            carried = results[: self.carried]
            if self.stacked:
                steps.append(results[self.carried :])
        return [*carried, *self._stacks(starts, steps, 2 + self.carried)]


@dataclass(frozen=True)
class Scan(Iteration, name="scan"):
    """`scan(*carried, *first rows, *scanned, *captured)`: one step for each row of the `scanned` operands.

    The body maps `(*carried, *rows of scanned, *captured)` to `(*carried, *rows)`.
    """

    scanned: int = 1

    def requires(self, *inputs: Shape) -> Iterator[Guard]:
        first, *others = self.split(inputs)[2][: self.scanned]
        for other in others:
            yield Guard(first.dims[0], "==", other.dims[0], "it cannot scan {} and {} rows together")

    def accepts(self, *inputs: Shape) -> bool:
        """The rows of a scanned operand may lie any distance apart."""
        carried, starts, rest = self.split(inputs)
        rows = (Shape(x.dtype, x.dims[1:], x.strides[1:]) for x in rest[: self.scanned])
        return super().accepts(*carried, *starts, *rows, *rest[self.scanned :])

    def run(self, call: Call, *operands: Any) -> Sequence[Any]:
        carried, starts, rest = self.split(operands)
        scanned, captured = rest[: self.scanned], rest[self.scanned :]
        steps: list[Sequence[Array]] = []
        for row in range(len(scanned[0])):
            results = call(self.body, [*carried, *(x[row, ...] for x in scanned), *captured])
            carried = results[: self.carried]
            steps.append(results[self.carried :])
        return [*carried, *self._stacks(starts, steps, self.carried)]


@dataclass(frozen=True)
class MapSequence(Control, name="map_sequence"):
    """`map_sequence(*sequences, *captured)`: the body's results for each set of items, as sequences."""

    body: Module
    sequences: int = 1

    def run(self, call: Call, *operands: Any) -> Sequence[Any]:
        sequences, captured = operands[: self.sequences], operands[self.sequences :]
        if len(lengths := {len(sequence) for sequence in sequences}) > 1:
            raise OperandError(f"its sequences have the lengths {sorted(lengths)}")
        steps = [call(self.body, [*items, *captured]) for items in zip(*sequences, strict=True)]
        return [[step[index] for step in steps] for index in range(len(self.body.results))]


def nested(module: Module) -> Iterator[Instruction]:
    """Its instructions, each loop or branch after those of its bodies."""
    for at in module:
        for body in at.op.modules if isinstance(at.op, ControlOp) else ():
            yield from nested(body)
        yield at
