"""An engine for each set of weights that a graph is called with.

Dynamo passes parameters and buffers as arguments, and shares a graph among all instances of a class. An engine has its
weights folded and packed, so each call makes sure that they are still what they were.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch

from fusile.compat._dynamo.watch import Watch
from fusile.runtime.engine import Engine

_FEW_CALLS = 8
_PATIENCE = 3  # a weight that has so often changed within a few calls becomes an ordinary input


class _Binding:
    """An engine, and the weights that it was compiled for. It does not keep their module alive."""

    def __init__(self, engine: Engine, weights: Mapping[str, torch.Tensor], on_death: Callable[..., None]) -> None:
        self.engine, self.calls = engine, 0
        self._names, self._watch = list(weights), Watch(list(weights.values()))
        self._references = [weakref.ref(weight, partial(on_death, name)) for name, weight in weights.items()]

    def changed(self, weights: Sequence[torch.Tensor]) -> list[str]:
        return [self._names[at] for at in self._watch.changed(weights)]


class Engines:
    def __init__(
        self, compile_with: Callable[[dict[str, torch.Tensor]], Engine], inputs: Sequence[str], weights: Collection[str]
    ) -> None:
        """`inputs` names a call's arguments, of which some are `weights`."""
        self._compile_with, self._inputs = compile_with, inputs
        self._restlessness: Counter[str] = Counter()
        self._bindings: dict[tuple[int, ...], _Binding] = {}  # by the identities of the weights
        self._is_weight = [name in weights for name in inputs]
        self._feeds = self._places_of_feeds()
        self._lock = threading.Lock()

    def _places_of_feeds(self) -> list[tuple[str, int]]:
        return [(name, at) for at, name in enumerate(self._inputs) if not self._is_weight[at]]

    def find(self, arguments: Sequence[Any]) -> tuple[Engine, list[tuple[str, int]]]:
        """The engine for this call, and the name and the place of each argument that it takes."""
        with self._lock:
            weights = list(compress(arguments, self._is_weight))
            binding = self._bindings.get(key := tuple(map(id, weights)))
            if binding and (culprits := binding.changed(weights)):
                self._drop(key, culprits)
                binding = None
            binding = binding or self._bind(arguments)
            binding.calls += 1
            return binding.engine, self._feeds

    def _drop(self, key: tuple[int, ...], culprits: Iterable[str]) -> None:
        if (binding := self._bindings.pop(key, None)) and binding.calls <= _FEW_CALLS:
            self._restlessness.update(culprits)

    def _bind(self, arguments: Sequence[Any]) -> _Binding:
        is_weight = [
            old and self._restlessness[name] < _PATIENCE
            for name, old in zip(self._inputs, self._is_weight, strict=True)
        ]
        if is_weight != self._is_weight:
            self._bindings, self._is_weight = {}, is_weight
            self._feeds = self._places_of_feeds()
        weights = dict(compress(zip(self._inputs, arguments, strict=True), is_weight))
        key = tuple(map(id, weights.values()))
        self._bindings[key] = _Binding(self._compile_with(weights), weights, lambda name, _: self._drop(key, [name]))
        return self._bindings[key]
