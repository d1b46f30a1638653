"""Calls that hand outputs on to the next call's inputs."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fusile.ir.dtypes import Array
from fusile.ir.guards import WrongGuess
from fusile.ir.inputs import DeviceArray, checked_inputs
from fusile.ops.cache import CacheFull
from fusile.runtime.executable import BoundCall, Request
from fusile.runtime.feeding import Feeding
from fusile.runtime.stream_source import StreamSource
from fusile.runtime.variants import Variants, key_of, out_of_memory

_LEAST_CAPACITY = 64


class Stream:
    """A sequence of calls. Make one with `engine.stream`. It serves one thread at a time."""

    def __init__(self, variants: Variants, feeding: Feeding | None) -> None:
        assert isinstance(variants.source, StreamSource)
        self._variants, self._source, self._feeding = variants, variants.source, feeding
        self._places = {name: place for place, (name, _) in enumerate(variants.inputs)}
        carried = sorted(self._source.carried.items(), reverse=True)
        self._moves = [(output, self._places[name]) for output, name in carried]  # the last output first
        self._paired = dict.fromkeys(self._source.carried.values())
        self._cache_names = [name for name, _ in variants.inputs[len(self._source.own_inputs) :]]
        self.reset()

    def reset(self) -> None:
        """Forgets what is carried, so that the next call must give all inputs."""
        self._values: list[Any] = []  # of the last call, with the carried ones replaced; a whole cache, if it grows
        self._lengths: list[int] = []
        self._capacity = _LEAST_CAPACITY
        self._steady: BoundCall | None = None
        """The last call, if what it carried on has the shapes that it was given."""
        self._fresh: list[tuple[str, int, Any, Any, Any]] = []  # its other inputs' names, places and kinds

    @property
    def state(self) -> dict[str, Any]:
        """Copies of the inputs that the next call will be given."""
        return {
            name: np.array(x) if isinstance(x, np.ndarray | DeviceArray) else x for name, x in self._carried.items()
        }

    @property
    def _carried(self) -> dict[str, Any]:
        carried = {name: self._values[self._places[name]] for name in self._paired if self._values}
        for (name, axis), length in zip(self._source.axes.items(), self._lengths, strict=False):
            carried[name] = _filled(carried[name], axis, length)
        return carried

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """The outputs that are not carried. An input that is given takes the place of the carried one.

        A call that fails leaves the state as it was.
        """
        if self._feeding:
            inputs = self._feeding(inputs, carried=self._paired if self._values else ())
        try:
            if (call := self._steady) and len(inputs) == len(self._fresh):
                values = self._values
                for name, place, kind, dims, dtype in self._fresh:
                    x: Any = inputs.get(name)
                    if type(x) is not kind or x.shape != dims or x.dtype != dtype:
                        break
                    values[place] = x
                else:
                    try:
                        return self._carry_on(values, call(values))
                    except WrongGuess:
                        pass
            return self._run_growing(inputs) if self._source.axes else self._run_checked({**self._carried, **inputs})
        except MemoryError as error:
            raise out_of_memory(error) from None

    def _carry_on(self, values: list[Any], results: list[Any]) -> list[Any]:
        for output, place in self._moves:
            result = results.pop(output)
            if self._steady and result.shape != values[place].shape:
                self._steady = None
            values[place] = result
        self._values = values
        return results

    def _run_checked(self, feeds: Mapping[str, Any]) -> list[Any]:
        values = self._variants.signature.checked(feeds)
        _, call, results = self._variants.run(Request(values))
        self._steady, key = None, key_of(values)
        results = self._carry_on(values, results)
        if key is not None and key == key_of(values):
            given = ((name, place, values[place]) for name, place in self._places.items() if name not in self._paired)
            self._steady, self._fresh = call, [(name, place, type(x), x.shape, x.dtype) for name, place, x in given]
        return results

    def _run_growing(self, inputs: Mapping[str, Any]) -> list[Any]:
        axes, places, capacity = self._source.axes, self._places, self._capacity
        if self._values and axes.keys().isdisjoint(inputs):
            caches = [self._values[places[name]] for name in axes]
            feeds = {name: self._values[places[name]] for name in self._paired}
            feeds.update(zip(axes, _stand_ins(caches, axes.values(), self._lengths), strict=True))
            feeds.update(inputs)
        else:
            own = self._source.own_inputs
            feeds = dict(zip(places, checked_inputs(own, {**self._carried, **inputs}), strict=False))
            capacity = max(capacity, *(2 * feeds[name].shape[axis] for name, axis in axes.items()))
            caches = [_with_room(feeds[name], axis, capacity) for name, axis in axes.items()]
        while True:
            try:
                values = self._variants.signature.checked(feeds | dict(zip(self._cache_names, caches, strict=True)))
                results = self._variants.run(Request(values)).results
                break
            except CacheFull as full:
                capacity, triples = 2 * full.needed, zip(caches, axes, axes.values(), strict=True)
                caches = [
                    _with_room(_filled(x, axis, feeds[name].shape[axis]), axis, capacity) for x, name, axis in triples
                ]
        self._lengths, self._capacity = results.pop().tolist(), capacity
        return self._carry_on(values, results)


def _filled(cache: Any, axis: int, length: int) -> Any:
    return cache[(slice(None),) * axis + (slice(length),)]


def _stand_ins(caches: Sequence[Any], axes: Iterable[int], lengths: Sequence[int]) -> Iterator[Any]:
    """A paired input only gives its sizes, so caches that are alike share one view."""
    views: dict[Hashable, Any] = {}
    for cache, axis, length in zip(caches, axes, lengths, strict=True):
        if (key := (cache.shape, cache.dtype, axis, length)) not in views:
            views[key] = _filled(cache, axis, length)
        yield views[key]


def _with_room(value: Any, axis: int, capacity: int) -> Array:
    cache = np.empty((*value.shape[:axis], capacity, *value.shape[axis + 1 :]), value.dtype)
    cache.swapaxes(0, axis)[: value.shape[axis]] = np.asarray(value).swapaxes(0, axis)
    return cache
