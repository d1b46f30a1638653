"""The activation functions that a recurrent layer's attributes name."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

from fusile.builder import activations
from fusile.builder.recurrent_cells import Activation
from fusile.builder.value import Value, apply, constant, where
from fusile.errors import FusileError
from fusile.ops import pointwise

# Each function, with the settings that it takes.
_FUNCTIONS: dict[str, tuple[Callable[..., Value], tuple[str, ...]]] = {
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


@dataclass(frozen=True)
class _Named:
    function: Callable[..., Value]
    settings: dict[str, float]

    def __call__(self, x: Value) -> Value:
        return self.function(x, **self.settings)


def named_activations(
    names: Sequence[str], count: int, directions: int, alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """The `count` functions of a cell. The names are those of one direction, and then those of the other."""
    if len(names) not in (directions * count, 2 * count):
        raise FusileError(f"it needs {directions * count} activation functions, not {len(names)}")
    supplies = {"alpha": iter(alphas), "beta": iter(betas)}
    functions = [_named(name, supplies) for name in names[: directions * count]]
    pairs = zip(functions, functions[-count:], strict=False)
    return [first if first == last else partial(_by_direction, first, last) for first, last in pairs]


def _named(name: str, supplies: dict[str, Iterator[float]]) -> _Named:
    """Uses up an `alpha` or a `beta` only if the function takes one, and falls back on its default."""
    if name.lower() not in _FUNCTIONS:
        raise FusileError(f"there is no activation function {name!r}")
    function, settings = _FUNCTIONS[name.lower()]
    return _Named(function, {key: value for key in settings for value in islice(supplies[key], 1)})


def _by_direction(forward: Activation, backward: Activation, x: Value) -> Value:
    return where(constant([[[True]], [[False]]]), forward(x), backward(x))
