"""Calls that hand outputs on to the next call's inputs, and grow a cache in place."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dims import Dim
from fusile.ir.dtypes import INT64, Array
from fusile.ir.inputs import DeviceArray, TensorInfo, checked_inputs
from fusile.ir.module import Instruction, Module
from fusile.ir.program import Program
from fusile.ir.shape import Shape
from fusile.ops.cache import Append, CacheFull, Filled
from fusile.ops.indexing import Concat
from fusile.ops.sizes import Sizes
from fusile.runtime.executable import Intake
from fusile.runtime.sources import Source

_CAPACITY = Dim("#capacity")
_LEAST_CAPACITY = 64


def _growth_axis(module: Module, result: Instruction, carried_to: str) -> int | None:
    """The axis along which `result` is its paired input followed by something new."""
    match result:
        case Instruction(Concat(axis), [first, _]) if first is module.parameters[carried_to]:
            return axis if result.shape.is_numeric and isinstance(first.dims[axis], Dim) else None
    return None


def growth_axes(source: Source, pairs: Mapping[str, str], sample: Program | None) -> dict[str, int]:
    """Checks the pairs, and finds in `sample` those whose caches can grow in place."""
    outputs, inputs = [name for name, _ in source.outputs], dict(source.inputs)
    axes = {}
    for output, name in pairs.items():
        if output not in outputs or name not in inputs or list(pairs.values()).count(name) > 1:
            raise FusileError(f"Cannot carry {output!r} to {name!r}: pair outputs with inputs, each input once.")
        if sample and (axis := _growth_axis(sample.main, sample.main.results[outputs.index(output)], name)) is not None:
            axes[name] = axis
    return axes


class StreamSource:
    """A model whose growing outputs are written into caches with room to spare.

    It takes one more input for each cache. It returns the cache in place of such an output, and at the end their
    lengths. The paired input remains, but only to give its sizes.
    """

    def __init__(
        self, source: Source, inputs: list[TensorInfo], pairs: Mapping[str, str], axes: dict[str, int]
    ) -> None:
        outputs, declared = [name for name, _ in source.outputs], dict(inputs)
        self._source, self.own_inputs, self.trusts_names = source, inputs, source.trusts_names
        self.outline = source.outline
        self.carried = {outputs.index(output): name for output, name in pairs.items()}
        self.axes = axes
        """For each input whose cache grows in place."""
        self.inputs = inputs + [self._cache(name, declared[name]) for name in self.axes]
        self.cache_names = {name: label for name, (label, _) in zip(axes, self.inputs[len(inputs) :], strict=True)}
        self.outputs = [*source.outputs, TensorInfo("#lengths", Shape(INT64, [len(self.axes)]))]

    def _cache(self, name: str, shape: Shape) -> TensorInfo:
        dims = [_CAPACITY if axis == self.axes[name] else dim for axis, dim in enumerate(shape.dims)]
        return TensorInfo(f"#cache of {name}", Shape(shape.dtype, dims))

    def build(self, inputs: Sequence[TensorInfo], pinned: Mapping[str, int], example: Sequence[Any] | None) -> Program:
        count = len(self.own_inputs)
        main = self._source.build(inputs[:count], pinned, example and example[:count]).main
        start, caches, lengths = next(iter(main)), {}, {}
        for name, (label, shape) in zip(self.axes, inputs[count:], strict=True):
            caches[name] = main.add_parameter(label, shape)
            main.move(caches[name], before=start)
        results = list(main.results)
        for index, name in self.carried.items():
            if name in caches:
                lengths[name] = main.results[index].dims[self.axes[name]]
                results[index] = self._grow(main, main.results[index], name, caches[name])
        results = [results[at] if self.carried.get(at) in caches else result for at, result in enumerate(main.results)]
        main.set_inputs(main.seal(), [*results, main.insert(Sizes(tuple(lengths[name] for name in self.axes))())])
        return Program(main)

    def _grow(self, main: Module, present: Instruction, name: str, cache: Instruction) -> Instruction:
        past, axis = main.parameters[name], self.axes[name]
        if present.op != Concat(axis) or present.inputs[:-1] != (past,):
            raise FusileError(f"The output that is carried to {name!r} does not extend it in this call.")
        grown = Append(axis, past.dims[axis])(cache, present.inputs[1])
        for old, memory in ((present, grown), (past, cache)):
            main.substitute(old, Filled(axis, old.dims[axis])(memory))
        return grown


class Stream:
    """A sequence of calls. Make one with `engine.stream`. It serves one thread at a time."""

    def __init__(
        self, source: StreamSource, run: Callable[[Mapping[str, Any]], list[Any]], intake: Intake | None
    ) -> None:
        self._source, self._run, self._intake = source, run, intake
        self.reset()

    def reset(self) -> None:
        """Forgets what is carried, so that the next call must give all inputs."""
        self._carried: dict[str, Any] = {}
        self._caches: dict[str, Array] = {}
        self._capacity = _LEAST_CAPACITY

    @property
    def state(self) -> dict[str, Any]:
        """Copies of the inputs that the next call will be given."""
        return {
            name: np.array(value) if isinstance(value, np.ndarray | DeviceArray) else value
            for name, value in self._carried.items()
        }

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """The outputs that are not carried. An input that is given takes the place of the carried one.

        A call that fails leaves the state as it was.
        """
        source = self._source
        if self._intake:
            inputs = {name: self._intake(value) for name, value in inputs.items()}
        feeds, caches, capacity = {**self._carried, **inputs}, dict(self._caches), self._capacity
        if stale := [name for name in source.axes if name in inputs or name not in caches]:
            feeds = dict(
                zip((name for name, _ in source.own_inputs), checked_inputs(source.own_inputs, feeds), strict=True)
            )
            capacity = max(capacity, *(2 * feeds[name].shape[source.axes[name]] for name in stale))
            stale = stale if capacity == self._capacity else list(source.axes)
        while True:
            caches |= {name: _with_room(np.asarray(feeds[name]), source.axes[name], capacity) for name in stale}
            try:
                *results, lengths = self._run(
                    feeds | {source.cache_names[name]: cache for name, cache in caches.items()}
                )
                break
            except CacheFull as full:
                capacity, stale = 2 * full.needed, list(source.axes)
        carried = {name: results[index] for index, name in source.carried.items()}
        self._caches, self._capacity = {name: carried[name] for name in source.axes}, capacity
        for (name, axis), length in zip(source.axes.items(), lengths.tolist(), strict=True):
            carried[name] = carried[name][(slice(None),) * axis + (slice(length),)]
        self._carried = carried
        return [result for index, result in enumerate(results) if index not in source.carried]


def _with_room(value: Array, axis: int, capacity: int) -> Array:
    cache = np.empty((*value.shape[:axis], capacity, *value.shape[axis + 1 :]), value.dtype)
    cache.swapaxes(0, axis)[: value.shape[axis]] = value.swapaxes(0, axis)
    return cache
