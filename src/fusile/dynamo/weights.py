"""An engine for each set of weights that a graph is called with.

Dynamo passes parameters and buffers as arguments, and shares a graph among all instances of a class. An engine has its
weights folded and packed, so each call makes sure that they are still what they were.
"""

import operator
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch

from fusile.frontends.torch.tensors import is_dense, memory_order, to_array
from fusile.runtime.engine import Engine

_SAMPLED_BYTES = 64  # at each end of a weight, and in its middle
_FEW_CALLS = 8
_PATIENCE = 3  # a weight that has so often changed within a few calls becomes an ordinary input

_version = operator.attrgetter("_version")


class _Watch:
    """Tells whether tensors have changed, without reading all of them.

    PyTorch counts the changes of a tensor, but not those made through `.data` or NumPy, nor any under inference mode.
    Samples of the contents show those, unless they are confined to a part.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._counted = [not tensor.is_inference() for tensor in tensors]
        self._samples = [sample for tensor in tensors for sample in _samples(tensor)]
        self._seen, self._contents = self._counts(tensors), b"".join(self._samples)

    def _counts(self, tensors: Sequence[torch.Tensor]) -> tuple[list[int], list[int]]:
        return list(map(torch.Tensor.data_ptr, tensors)), list(map(_version, compress(tensors, self._counted)))

    def holds(self, tensors: Sequence[torch.Tensor]) -> bool:
        """The addresses come first: only while they stay are the samples valid memory."""
        return self._counts(tensors) == self._seen and b"".join(self._samples) == self._contents


def _samples(tensor: torch.Tensor) -> list[memoryview]:
    if not tensor.is_cpu or not is_dense(tensor):
        return []
    data = to_array(tensor).transpose(memory_order(tensor)).reshape(-1).view(np.uint8).data
    if len(data) <= 3 * _SAMPLED_BYTES:
        return [data]
    return [data[start:][:_SAMPLED_BYTES] for start in (0, len(data) // 2, -_SAMPLED_BYTES)]


class _Binding:
    """An engine, and the weights that it was compiled for. It does not keep their module alive."""

    def __init__(self, engine: Engine, weights: Mapping[str, torch.Tensor], on_death: Callable[..., None]) -> None:
        self.engine, self.calls = engine, 0
        self.watch = _Watch(list(weights.values()))
        self._each = {name: _Watch([weight]) for name, weight in weights.items()}
        self._references = [weakref.ref(weight, partial(on_death, name)) for name, weight in weights.items()]

    def changed(self, weights: Sequence[torch.Tensor]) -> list[str]:
        return [name for (name, watch), x in zip(self._each.items(), weights, strict=True) if not watch.holds([x])]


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
            if binding is None or not binding.watch.holds(weights):
                self._drop(key, binding.changed(weights) if binding else [])
                binding = self._bind(arguments)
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
