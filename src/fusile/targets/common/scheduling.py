"""From a lowered module to its schedule."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from fusile.ir.builtins import Buffer, Literal, Parameter, Place, Return
from fusile.ir.guards import Guard
from fusile.ir.module import Instruction, Module
from fusile.ir.shape import Shape
from fusile.ops.sizes import Expect, Inspection, ReadSize
from fusile.runtime.schedule import Check, Launch, Location, Read, Result, Schedule
from fusile.targets.common.control_flow import schedule_control
from fusile.targets.common.scope import Names, Scope

_MOST_EXPECTED = 16  # elements that are compared one by one


@dataclass(frozen=True)
class Scheduler:
    """What a target does without Python."""

    launches: Callable[[Instruction], bool]
    controls: Callable[[Instruction], bool]  # a loop or a branch
    inspects: bool  # whether it reads sizes out of tensors
    reads_device: Callable[[Instruction], bool] = lambda at: False  # a host call that wants all operands located

    def schedule(self, module: Module, outer: Iterable[str] = ()) -> Schedule:
        """The caller gives values to the `outer` symbols, and to those of the parameters."""
        parameters = module.parameters.values()
        scope = Scope(module, Names(), [*outer, *(symbol.name for at in parameters for symbol in at.shape.symbols)])
        scope.held.update(parameters)
        supplied = [self._supply(scope, result) for result in module.results]
        scope.check_guards()
        self.emit(scope)
        results = tuple(map(Result, map(scope.location_for_host, module.results), supplied))
        inputs = tuple(scope.homes[at].region if at in scope.homes else None for at in parameters)
        return Schedule(module, tuple(scope.steps), scope.names.regions, inputs, tuple(scope.names.literals), results)

    def _supply(self, scope: Scope, result: Instruction) -> bool:
        buffer = scope.buffer_filled_by(result)
        if not buffer or buffer in scope.destinations or not scope.knows(buffer.shape.bytes, *result.dims):
            return False
        location = Location(scope.names.region())
        scope.destinations[buffer] = lambda scope, size: location
        return True

    def emit(self, scope: Scope) -> None:
        dying: dict[int, list[int]] = defaultdict(list)  # blocks, by the place of their last reader
        for at, place in scope.aliases.place.items():
            if isinstance(at.op, Parameter | Literal | Place | Return) or at.viewed or at in scope.homes:
                pass
            elif isinstance(at.op, Buffer):
                self._allocate(scope, at)
            elif self.launches(at):
                scope.steps.append(Launch(at, tuple(map(scope.location, at.inputs))))
            elif self.controls(at):
                blocks = schedule_control(scope, at, self.emit)
                dying[max(map(scope.aliases.last_read, (at, *at.readers)))] += blocks
            elif not (self.inspects and isinstance(at.op, Inspection) and not at.readers and _inspect(scope, at)):
                _call_host(scope, at, self.reads_device(at))
            if not isinstance(at.op, Return):
                scope.names.spare_blocks += dying.pop(place, [])

    def _allocate(self, scope: Scope, at: Instruction) -> None:
        if destination := scope.destinations.get(at):
            scope.homes[at] = destination(scope, at.shape.bytes)
        else:
            scope.homes[at] = scope.reserve(scope.names.region(), at.shape.bytes, at)


def _call_host(scope: Scope, at: Instruction, located: bool) -> None:
    if at.aliased:
        result = scope.location_for_host(at)
    else:
        scope.held.add(at)
        result = scope.location(at) if type(at.shape) is Shape and at.shape.is_numeric else None
    call = scope.host_call(at, result)
    scope.steps.append(call._replace(operands=tuple(map(scope.location, at.inputs))) if located else call)
    if at.op.binds:
        scope.known.update(dim.name for dim in at.op.binds)
        scope.check_guards()


def _inspect(scope: Scope, at: Instruction) -> bool:
    """False if it takes NumPy."""
    [x], call = at.inputs, scope.host_call(at)
    if isinstance(at.op, ReadSize) and x.dtype.kind in "iu":
        scope.steps.append(Read(at.op.symbol, scope.location(x), x.dtype))
        scope.known.add(at.op.symbol.name)
        scope.check_range(at.op.symbol, call)
        scope.check_guards()
        return True
    if not isinstance(at.op, Expect) or type(x.shape) is not Shape or x.dtype.kind not in "biuf":
        return False
    expected = at.op.expected.data
    if (x.dtype, x.dims) != (expected.dtype, expected.shape) or expected.size > _MOST_EXPECTED:
        return False
    bits = expected.view(f"i{expected.itemsize}")
    for index in np.ndindex(bits.shape):
        offset = sum(place * stride for place, stride in zip(index, x.shape.strides, strict=True)) * bits.itemsize
        scope.steps.append(Read(found := scope.names.symbol("found"), scope.location(x).moved(offset), bits.dtype))
        scope.steps.append(Check(Guard(found, "==", int(bits[index])), call))
    return True
