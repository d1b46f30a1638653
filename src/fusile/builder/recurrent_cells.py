"""One step of an RNN, a GRU or an LSTM, in all directions at once. A state is [direction, batch, width]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from fusile.builder.value import Value

Activation = Callable[[Value], Value]


def chunks(x: Value, count: int, axis: int = -1) -> list[Value]:
    size = x.dims[axis] // count
    return [x.slice(axis, index * size, (index + 1) * size) for index in range(count)]


@dataclass(frozen=True)
class Cell:
    gates: ClassVar[int]

    recurrence: Value  # [direction, width, gates * width]
    activations: Sequence[Activation]
    extra: Value | None = None  # [direction, 1, any]: the vector that only this kind of cell has
    clip: float | None = None

    def clipped(self, x: Value) -> Value:
        return x if self.clip is None else x.at_least(-self.clip).at_most(self.clip)

    def step(self, projected: Value, *states: Any, **_: Any) -> Sequence[Value]:
        """The next states, the hidden one first. `projected` holds the input's share of all gates, and the biases."""
        raise NotImplementedError


class Simple(Cell):
    gates = 1

    def step(self, projected: Value, hidden: Value) -> Sequence[Value]:
        return [self.activations[0](self.clipped(projected + hidden @ self.recurrence))]


class Gru(Cell):
    """The gates are update, reset and candidate.

    `extra` is given if the reset gate applies after the recurrence, and is the bias that it applies to.
    """

    gates = 3

    def step(self, projected: Value, hidden: Value) -> Sequence[Value]:
        f, g = self.activations
        width, inputs = hidden.dims[-1], chunks(projected, 3)
        if self.extra is None:
            recurred = chunks(hidden @ self.recurrence.slice(-1, 0, 2 * width), 2)
        else:
            recurred = chunks(hidden @ self.recurrence, 3)
        update, reset = (f(self.clipped(inputs[gate] + recurred[gate])) for gate in range(2))
        if self.extra is None:
            remembered = (reset * hidden) @ self.recurrence.slice(-1, 2 * width, 3 * width)
        else:
            remembered = reset * (recurred[2] + self.extra)
        return [(1 - update) * g(self.clipped(inputs[2] + remembered)) + update * hidden]


class Lstm(Cell):
    """The gates are input, output, forget and candidate. `extra` holds the peephole weights of the first three."""

    gates = 4
    couples_gates = False

    def step(self, projected: Value, hidden: Value, cell: Value) -> Sequence[Value]:
        f, g, h = self.activations
        sums = chunks(projected + hidden @ self.recurrence, 4)

        def gate(index: int, seen: Value) -> Value:
            peeped = sums[index] if self.extra is None else sums[index] + chunks(self.extra, 3)[index] * seen
            return f(self.clipped(peeped))

        entering = gate(0, cell)
        staying = 1 - entering if self.couples_gates else gate(2, cell)
        cell = staying * cell + entering * g(self.clipped(sums[3]))
        return [gate(1, cell) * h(cell), cell]


class CoupledLstm(Lstm):
    couples_gates = True
