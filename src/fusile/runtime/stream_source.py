"""The program that a stream runs, which grows its caches in place."""

from collections.abc import Mapping, Sequence
from typing import Any

from fusile.errors import FusileError
from fusile.ir.dims import Dim
from fusile.ir.dtypes import INT64
from fusile.ir.inputs import TensorInfo
from fusile.ir.module import Instruction, Module
from fusile.ir.program import Program
from fusile.ir.shape import Shape
from fusile.ops.cache import Append, Filled
from fusile.ops.indexing import Concat
from fusile.ops.sizes import Sizes
from fusile.runtime.sources import Source

_CAPACITY = Dim("#capacity")


def _growth_axis(module: Module, result: Instruction, carried_to: str) -> int | None:
    """The axis along which `result` is its paired input followed by something new."""
    match result:
        case Instruction(Concat(axis), [first, _]) if first is module.parameters[carried_to]:
            return axis if result.shape.is_numeric and isinstance(first.dims[axis], Dim) else None
    return None


def growth_axes(
    source: Source, declared: Sequence[TensorInfo], pairs: Mapping[str, str], sample: Program | None
) -> dict[str, int]:
    """Checks the pairs, and finds in `sample` those whose caches can grow in place."""
    outputs, inputs = [name for name, _ in source.outputs], dict(declared)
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
        self.outline, self.weights = source.outline, source.weights
        self.carried = {outputs.index(output): name for output, name in pairs.items()}
        self.axes = axes
        """For each input whose cache grows in place."""
        self.inputs = inputs + [self._cache(name, declared[name]) for name in self.axes]
        self.outputs = [*source.outputs, *[TensorInfo("#lengths", Shape(INT64, [len(axes)]))] * bool(axes)]

    def _cache(self, name: str, shape: Shape) -> TensorInfo:
        dims = [_CAPACITY if axis == self.axes[name] else dim for axis, dim in enumerate(shape.dims)]
        return TensorInfo(f"#cache of {name}", Shape(shape.dtype, dims))

    def build(self, inputs: Sequence[TensorInfo], pinned: Mapping[str, int], example: Sequence[Any] | None) -> Program:
        count = len(self.own_inputs)
        program = self._source.build(inputs[:count], pinned, example and example[:count])
        if not self.axes:
            return program
        main = program.main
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
