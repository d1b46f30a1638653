"""A schedule that needs no Python: it checks its inputs' sizes, and allocates and measures its results."""

from typing import NamedTuple

from fusile.errors import FusileError
from fusile.ir.builtins import Element
from fusile.ir.dims import Dim
from fusile.ir.guards import Guard
from fusile.ir.inputs import TensorInfo
from fusile.ir.module import Module
from fusile.ir.shape import Shape
from fusile.runtime.schedule import Check, Result, Schedule, host_calls
from fusile.targets.common.control_flow import deliver, into
from fusile.targets.common.scope import Names, Scope
from fusile.targets.cpu.codegen.pointer import NATIVE_TYPES
from fusile.targets.cpu.runtime.generation import SCHEDULER

MAX_RANK = 8


class Port(NamedTuple):
    """An input or a result, as the frame has it."""

    name: str
    shape: Shape
    region: int
    sizes: list[Dim]  # the caller sets those of an input, and the schedule those of a result


class Interface(NamedTuple):
    schedule: Schedule
    inputs: list[Port]
    outputs: list[Port]


def check_passable(tensors: list[TensorInfo], role: str) -> None:
    for name, shape in tensors:
        if type(shape) is not Shape or shape.dtype not in NATIVE_TYPES or shape.rank > MAX_RANK:
            raise FusileError(
                f"Cannot export the {role} {name!r}, which is {shape}: a library passes tensors of booleans, integers "
                f"of 8 bits or more and floats of 16 or more, with at most {MAX_RANK} axes."
            )


def interface_of(module: Module, output_names: list[str]) -> Interface:
    scope = Scope(module, Names(), ())
    inputs = [_take(scope, name) for name in module.parameters]
    _match_sizes(scope, inputs)
    blocks = [scope.names.region() for _ in module.results]
    deliver(scope, SCHEDULER.emit, [(at, into(block, at)) for at, block in zip(module.results, blocks, strict=True)])
    outputs = [
        Port(name, at.shape, block, [scope.variable("result", dim) for dim in at.dims])
        for name, at, block in zip(output_names, module.results, blocks, strict=True)
    ]
    regions, results = tuple(port.region for port in inputs), tuple(Result(None, False) for _ in outputs)
    schedule = Schedule(module, tuple(scope.steps), scope.names.regions, regions, tuple(scope.names.literals), results)
    return Interface(schedule, inputs, outputs)


def check_native(module: Module) -> None:
    calls = (step.instruction for step in host_calls(SCHEDULER.schedule(module)))
    if names := list(dict.fromkeys(at.describe() for at in calls if not isinstance(at.op, Element))):
        raise FusileError(f"Cannot export a model with host steps, since they need Python: {', '.join(names)}.")


def _take(scope: Scope, name: str) -> Port:
    at = scope.module.parameters[name]
    return Port(name, at.shape, scope.location(at).region, [scope.names.symbol("given") for _ in at.dims])


def _match_sizes(scope: Scope, inputs: list[Port]) -> None:
    """The first axis that is a symbol on its own binds it."""
    others = []
    for name, shape, _, sizes in inputs:
        for axis, (dim, given) in enumerate(zip(shape.dims, sizes, strict=True)):
            subject = f"Input {name!r} is {shape}"
            if isinstance(dim, Dim) and not scope.knows(dim):
                scope.steps.append(
                    Check(Guard(dim.min, "<=", given, f"axis {axis} must be at least {dim.min}", subject))
                )
                if dim.max is not None:
                    scope.steps.append(
                        Check(Guard(given, "<=", dim.max, f"axis {axis} must be at most {dim.max}", subject))
                    )
                scope.bind(dim, given)
            else:
                wanted = dim if isinstance(dim, int) else "in keeping with the other axes that share its size"
                others.append(Check(Guard(given, "==", dim, f"axis {axis} must be {wanted}", subject)))
    scope.steps += others
    scope.check_guards()
