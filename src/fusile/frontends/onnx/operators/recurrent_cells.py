"""One step of an RNN, a GRU or an LSTM."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, ClassVar

from fusile.builder import activations
from fusile.builder.value import Value, apply
from fusile.errors import FusileError
from fusile.ops import pointwise

Activation = Callable[[Value], Value]

# Each function, with the settings that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[str, ...]]] = {
    "relu": (partial(apply, pointwise.Relu()), ()),
    "tanh": (partial(apply, pointwise.Tanh()), ()),
    "sigmoid": (partial(apply, pointwise.Sigmoid()), ()),
    "affine": (lambda x, alpha=1, beta=0: x * alpha + beta, ("alpha", "beta")),
    "leakyrelu": (activations.leaky_relu, ("alpha",)),
    "thresholdedrelu": (activations.thresholded_relu, ("alpha",)),
    "scaledtanh": (lambda x, alpha=1, beta=1: apply(pointwise.Tanh(), x * beta) * alpha, ("alpha", "beta")),
    "hardsigmoid": (activations.hard_sigmoid, ("alpha", "beta")),
    "elu": (activations.elu, ("alpha",)),
    "softsign": (activations.softsign, ()),
    "softplus": (activations.softplus, ()),
}


def activation(name: str, **supplies: Iterator[float]) -> Activation:
    """Uses up an `alpha` or a `beta` only if the function takes one, and falls back on its default."""
    if name.lower() not in _ACTIVATIONS:
        raise FusileError(f"there is no activation function {name!r}")
    function, settings = _ACTIVATIONS[name.lower()]
    return partial(function, **{key: value for key in settings for value in islice(supplies[key], 1)})


def chunks(x: Value, count: int, axis: int = -1) -> list[Value]:
    size = x.dims[axis] // count
    return [x.slice(axis, index * size, (index + 1) * size) for index in range(count)]


@dataclass
class Cell:
    """The step of one direction, as the scan's body sees it."""

    gates: ClassVar[int]
    default_activations: ClassVar[tuple[str, ...]]

    recurrence: Value  # [hidden, gates * hidden]
    extra: Value | None  # the vector that only this kind of cell has
    activations: Sequence[Activation]
    clip: float | None

    def clipped(self, x: Value) -> Value:
        return x if self.clip is None else x.at_least(-self.clip).at_most(self.clip)

    def step(self, projected: Value, *states: Any, **_: Any) -> Sequence[Value]:
        """The next states, the hidden one first. `projected` holds the input's share of all gates, and the biases."""
        raise NotImplementedError


class Simple(Cell):
    gates, default_activations = 1, ("Tanh",)

    def step(self, projected: Value, hidden: Value) -> Sequence[Value]:
        return [self.activations[0](self.clipped(projected + hidden @ self.recurrence))]


class Gru(Cell):
    """`extra` is given if the reset gate applies after the recurrence, and is the bias that it applies to."""

    gates, default_activations = 3, ("Sigmoid", "Tanh")

    def step(self, projected: Value, hidden: Value) -> Sequence[Value]:
        f, g = self.activations
        width, inputs = hidden.dims[1], chunks(projected, 3)
        if self.extra is None:
            recurred = chunks(hidden @ self.recurrence.slice(1, 0, 2 * width), 2)
        else:
            recurred = chunks(hidden @ self.recurrence, 3)
        update, reset = (f(self.clipped(inputs[gate] + recurred[gate])) for gate in range(2))
        if self.extra is None:
            remembered = (reset * hidden) @ self.recurrence.slice(1, 2 * width, 3 * width)
        else:
            remembered = reset * (recurred[2] + self.extra)
        return [(1 - update) * g(self.clipped(inputs[2] + remembered)) + update * hidden]


class Lstm(Cell):
    """`extra` holds the peephole weights."""

    gates, default_activations = 4, ("Sigmoid", "Tanh", "Tanh")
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
