"""One step of an RNN, a GRU or an LSTM."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from fusile.errors import FusileError
from fusile.frontend.value import Value, apply, where
from fusile.ops import pointwise

Activation = Callable[[Value], Value]

# Each function, with the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (lambda x: apply(pointwise.Relu(), x), ()),
    "tanh": (lambda x: apply(pointwise.Tanh(), x), ()),
    "sigmoid": (lambda x: apply(pointwise.Sigmoid(), x), ()),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1, 0)),
    "leakyrelu": (lambda x, alpha: where(x < 0, x * alpha, x), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: where(x >= alpha, x, 0), (1,)),
    "scaledtanh": (lambda x, alpha, beta: apply(pointwise.Tanh(), x * beta) * alpha, (1, 1)),
    "hardsigmoid": (lambda x, alpha, beta: (x * alpha + beta).at_least(0).at_most(1), (0.2, 0.5)),
    "elu": (lambda x, alpha: where(x < 0, (x.exp() - 1) * alpha, x), (1,)),
    "softsign": (lambda x: x / (abs(x) + 1), ()),
    "softplus": (lambda x: x.at_least(0) + ((-abs(x)).exp() + 1).log(), ()),
}


def activation(name: str, alphas: Iterator[float], betas: Iterator[float]) -> Activation:
    """Only the functions that have an alpha or a beta use one up."""
    if name.lower() not in _ACTIVATIONS:
        raise FusileError(f"there is no activation function {name!r}")
    function, defaults = _ACTIVATIONS[name.lower()]
    settings = [next(given, default) for given, default in zip((alphas, betas), defaults, strict=False)]
    return lambda x: function(x, *settings)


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
