"""Taking out of a loop what is the same in every step."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from fusile.ir.builtins import Element, Literal, Parameter
from fusile.ir.module import Instruction, Module, copy_of_constant
from fusile.ir.shape import TupleShape
from fusile.ops.control import Iteration, Loop, Scan
from fusile.ops.indexing import Concat, Iota
from fusile.ops.matmul import Anchor
from fusile.ops.pointwise import Pointwise
from fusile.ops.reduce import Reduce, Softmax
from fusile.ops.sizes import Sizes
from fusile.ops.views import Identity, View

T = TypeVar("T")

# A loop may take no step, so only what no data can make fail may run before it.
_HARMLESS = Literal | Pointwise | Reduce | Softmax | Anchor | Concat | Iota | Sizes | View


def hoist_invariants(module: Module) -> None:
    """A carried value that each step passes on is captured instead, and what follows from those is computed once."""
    known = {symbol.name for at in module.parameters.values() for symbol in at.shape.symbols}
    for at in module:
        if isinstance(at.op, Iteration) and _is_regular(at):
            hoist_invariants(body := at.op.body.copy())
            _take_in_constants(module, loop := _capture_passed_on(module, at, body))
            _hoist(module, loop, known)
        known |= {dim.name for dim in at.op.binds}


def _controls(op: Iteration) -> int:
    """A loop's body takes a count where the loop takes a limit and a condition, and gives a condition."""
    return int(isinstance(op, Loop))


def _is_regular(at: Instruction) -> bool:
    op = at.op
    assert isinstance(op, Iteration)
    counts = len(op.body.parameters) + op.stacked + _controls(op), len(op.body.results) - _controls(op)
    results = len(at.shape.parts) if isinstance(at.shape, TupleShape) else None
    fitting = counts == (len(at.inputs), results) and results == op.carried + op.stacked
    return fitting and all(isinstance(reader.op, Element) for reader in at.readers)


def _capture_passed_on(module: Module, at: Instruction, body: Module) -> Instruction:
    op = at.op
    assert isinstance(op, Iteration) and isinstance(at.shape, TupleShape)
    lead, parameters, results, parts = _controls(op), list(body.parameters.items()), body.results, at.shape.parts

    def is_passed_on(place: int) -> bool:
        parameter, initial = parameters[lead + place][1], at.inputs[2 * lead + place]
        same = parameter.shape == initial.shape.as_standard() == parts[place]
        return same and _unchanged(results[lead + place]) is parameter

    appends = op.appends if isinstance(op, Loop) else ()
    passed = [place for place in range(op.carried) if place not in appends and is_passed_on(place)]
    kept = [place for place in range(len(parts)) if place not in passed]
    body.set_inputs(body.seal(), [*results[:lead], *(results[lead + place] for place in kept)])
    body.parameters = dict(_moved_last(parameters, [lead + place for place in passed]))
    shape = TupleShape(*(parts[place] for place in kept))
    op = replace(op, body=body, carried=op.carried - len(passed), result=shape)
    if isinstance(op, Loop):
        op = replace(op, appends=tuple(map(kept.index, appends)))
    new = module.insert(op(*_moved_last(at.inputs, [2 * lead + place for place in passed])), at, at.origins)
    for reader in list(at.readers):
        assert isinstance(reader.op, Element)
        place = reader.op.index
        module.substitute(reader, at.inputs[2 * lead + place] if place in passed else Element(kept.index(place))(new))
    if at.module:
        module.remove(at)
    return new


def _unchanged(value: Instruction) -> Instruction:
    while isinstance(value.op, Identity):
        value = value.inputs[0]
    return value


def _moved_last(items: Sequence[T], places: Sequence[int]) -> list[T]:
    return [*(item for place, item in enumerate(items) if place not in places), *(items[place] for place in places)]


def _captured(at: Instruction) -> dict[Instruction, Instruction]:
    """The body's parameters that stay the same, and the operands that they stand for."""
    op = at.op
    assert isinstance(op, Iteration)
    varying = _controls(op) + op.carried + (op.scanned if isinstance(op, Scan) else 0)
    captured = list(op.body.parameters.values())[varying:]
    return dict(zip(captured, at.inputs[len(at.inputs) - len(captured) :], strict=True))


def _is_alike(inner: Instruction, outer: Instruction) -> bool:
    return inner.shape.as_standard() == outer.shape.as_standard()


def _take_in_constants(module: Module, at: Instruction) -> None:
    """An importer does the same, but weights may become literals only after it."""
    assert isinstance(at.op, Iteration)
    body, captured = at.op.body, _captured(at)
    operands = list(at.inputs[: len(at.inputs) - len(captured)])
    for inner, outer in captured.items():
        if inner.shape.is_numeric and _is_alike(inner, outer) and (constant := copy_of_constant(outer)):
            body.substitute(inner, constant)
            body.parameters = {name: other for name, other in body.parameters.items() if other is not inner}
            body.remove(inner)
        else:
            operands.append(outer)
    module.set_inputs(at, operands)


def _hoist(module: Module, at: Instruction, known: set[str]) -> None:
    """Constants stay in the body, whose kernels pack them; so do views, which cost nothing."""
    assert isinstance(at.op, Iteration)
    body, outside = at.op.body, {inner: outer for inner, outer in _captured(at).items() if _is_alike(inner, outer)}
    variable = set(outside)
    for inner in body:
        if _can_leave(inner, module, known) and all(x in outside for x in inner.inputs):
            outside[inner] = inner.reading(*(outside[x] for x in inner.inputs))
            if inner.op.symbols or variable.intersection(inner.inputs):
                variable.add(inner)
    operands = list(at.inputs)
    for inner in reversed(list(body)):
        if inner.module and inner.readers and inner in variable and not isinstance(inner.op, View | Parameter):
            operands.append(module.insert(outside[inner], before=at))
            parameter = Parameter(_unused_name(body), inner.shape.as_standard())()
            body.substitute(inner, body.insert(parameter, before=next(iter(body))))
    module.set_inputs(at, operands)


def _can_leave(inner: Instruction, outer: Module, known: set[str]) -> bool:
    harmless = isinstance(inner.op, _HARMLESS) and all(shape.is_numeric for shape in (inner.shape, *inner.input_shapes))
    sized = all(symbol.name in known for symbol in inner.op.symbols)
    return harmless and sized and all(guard in outer.guards for guard in inner.guards)


def _unused_name(body: Module) -> str:
    return next(
        name for number in itertools.count(len(body.parameters)) if (name := f"p{number}") not in body.parameters
    )
