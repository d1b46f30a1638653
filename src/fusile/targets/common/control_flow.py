"""Loops and branches as steps of the schedule that they stand in.

A body reads its operands where they lie, and its kernels write its results where they are wanted. A carried value has
two blocks, which swap after each step. Stacked rows go straight into a block that grows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from fusile.ir.builtins import Element, Literal
from fusile.ir.dims import Dim, Size, minimum
from fusile.ir.dtypes import BOOL, INT64, STRING, DType
from fusile.ir.guards import Guard
from fusile.ir.module import Instruction, Module
from fusile.ir.shape import Dims, Shape, TupleShape
from fusile.ops.control import Branch, Control, Fail, Iteration, Loop, Scan
from fusile.runtime.schedule import Bind, Check, Choose, Exchange, Location, Read, Repeat, Transport, Write
from fusile.targets.common.scope import Destination, Scope

Emit = Callable[[Scope], None]
Kind = tuple[DType, int]  # a type and a rank


def is_plain_control(at: Instruction, holds: Callable[[DType], bool] = lambda dtype: dtype != STRING) -> bool:
    """Whether a loop or a branch deals only in tensors of types that the target `holds`, and in the right ones."""
    op = at.op
    if not isinstance(op, Branch | Loop | Scan) or not isinstance(at.shape, TupleShape):
        return False
    inner = (value.shape for body in op.modules for value in (*body.parameters.values(), *body.results))
    if not all(type(shape) is Shape and holds(shape.dtype) for shape in (*at.input_shapes, *at.shape.parts, *inner)):
        return False
    operands, results = ([(x.dtype, x.rank) for x in shapes] for shapes in (at.input_shapes, at.shape.parts))
    return all(isinstance(reader.op, Element) for reader in at.readers) and _is_typed(op, operands, results)


def _is_typed(op: Branch | Loop | Scan, operands: list[Kind], results: list[Kind]) -> bool:
    def maps(body: Module, taken: list[Kind], given: list[Kind]) -> bool:
        parameters, own = ([(x.dtype, x.shape.rank) for x in side] for side in (body.parameters.values(), body.results))
        return parameters == taken and (own == given or _fails(body))

    def rows(stacks: Sequence[Kind]) -> list[Kind]:
        return [(dtype, rank - 1) for dtype, rank in stacks]

    truth, number = (BOOL, 0), (INT64, 0)
    if isinstance(op, Branch):
        split = 1 + len(op.then.parameters)
        sides = maps(op.then, operands[1:split], results) and maps(op.otherwise, operands[split:], results)
        return sides and operands[:1] == [truth]
    controls = [number, truth] if isinstance(op, Loop) else []
    carried, starts, rest = map(list, op.split(operands[len(controls) :]))
    if operands[: len(controls)] != controls or results != [*carried, *starts]:
        return False
    if isinstance(op, Loop):
        return maps(op.body, [number, *carried, *rest], [truth, *carried, *rows(starts)])
    taken = [*carried, *rows(rest[: op.scanned]), *rest[op.scanned :]]
    return 0 < op.scanned <= len(rest) and maps(op.body, taken, [*carried, *rows(starts)])


def _fails(body: Module) -> bool:
    return any(isinstance(at.op, Fail) for at in body)


@dataclass(frozen=True)
class _Tensor:
    """In standard layout."""

    location: Location
    dims: Dims


def schedule_control(scope: Scope, at: Instruction, emit: Emit) -> list[int]:
    """Gives the results their homes, and returns the blocks that those take."""
    assert isinstance(at.op, Control) and isinstance(at.shape, TupleShape)
    results = _branch(scope, at, emit) if isinstance(at.op, Branch) else _Iteration(scope, at).schedule(emit)
    pairs = zip(at.shape.parts, results, strict=True)
    scope.settle((pair for shape, result in pairs for pair in zip(shape.dims, result.dims, strict=True)), at)
    for reader in at.readers:
        assert isinstance(reader.op, Element)
        scope.homes[reader] = results[reader.op.index].location
    return [result.location.region for result in results]


def _tensor(scope: Scope, value: Instruction) -> _Tensor:
    return _Tensor(scope.location(value), value.dims)


def _number(scope: Scope, value: Instruction, role: str) -> Size:
    if isinstance(value.op, Literal):
        return int(value.op.data)
    scope.steps.append(Read(symbol := scope.names.symbol(role), scope.location(value), value.dtype))
    scope.known.add(symbol.name)
    return symbol


def _enter(outer: Scope, owner: Instruction, body: Module, arguments: Sequence[_Tensor]) -> Scope:
    inner, pairs = Scope(body, outer.names, outer.known), list(zip(body.parameters.values(), arguments, strict=True))
    inner.homes.update((parameter, argument.location) for parameter, argument in pairs)
    inner.settle((pair for at, argument in pairs for pair in zip(at.dims, argument.dims, strict=True)), owner)
    return inner


def into(block: int, owner: Instruction) -> Destination:
    return lambda scope, size: scope.reserve(block, size, owner)


def _copy(scope: Scope, value: Instruction, destination: Destination) -> None:
    target = destination(scope, size := value.shape.elements * value.dtype.itemsize)
    if size != 0:
        scope.steps.append(Transport(target, scope.location(value), size))


def deliver(scope: Scope, emit: Emit, wanted: Sequence[tuple[Instruction, Destination]]) -> None:
    """Emits a body. A result that no kernel can write in its place is copied there."""
    copied = []
    for result, destination in wanted:
        if (buffer := scope.buffer_filled_by(result)) and buffer not in scope.destinations:
            scope.destinations[buffer] = destination
        else:
            copied.append((result, destination))
    emit(scope)
    for result, destination in copied:
        _copy(scope, result, destination)


def _branch(scope: Scope, at: Instruction, emit: Emit) -> list[_Tensor]:
    assert isinstance(at.op, Branch) and isinstance(at.shape, TupleShape)
    condition, operands = _number(scope, at.inputs[0], "condition"), iter(at.inputs[1:])
    sides = [body.results for body in at.op.modules if not _fails(body)]

    def size_of(index: int, axis: int, declared: Size) -> Size:
        sure = scope.knows(declared) and all(side[index].dims[axis] == declared for side in sides)
        return declared if sure else scope.variable("size", 0)

    results = [
        _Tensor(Location(scope.names.block()), tuple(size_of(index, *each) for each in enumerate(shape.dims)))
        for index, shape in enumerate(at.shape.parts)
    ]
    bodies = []
    for body in at.op.modules:
        inner = _enter(scope, at, body, [_tensor(scope, next(operands)) for _ in body.parameters])
        pairs = [] if _fails(body) else list(zip(body.results, results, strict=True))
        deliver(inner, emit, [(own, into(result.location.region, at)) for own, result in pairs])
        for own, result in pairs:
            _update(inner, result.dims, own.dims)
        bodies.append(tuple(inner.steps))
    scope.steps.append(Choose(at, condition, *bodies))
    return results


def _update(scope: Scope, variables: Dims, sizes: Dims) -> None:
    for variable, size in zip(variables, sizes, strict=True):
        if variable != size:
            assert isinstance(variable, Dim)
            scope.steps.append(Bind(variable, size))


class _Iteration:
    def __init__(self, scope: Scope, at: Instruction) -> None:
        assert isinstance(at.op, Iteration)
        self.scope, self.at, self.op, self.fails = scope, at, at.op, _fails(at.op.body)
        self.controls = 2 * isinstance(at.op, Loop)
        self.first = at.op.first if isinstance(at.op, Loop) else 0
        self.count = scope.variable("count", self.first)
        self.initial, self.starts, self.rest = at.op.split(at.inputs[self.controls :])
        results = () if self.fails else at.op.body.results[self.controls // 2 :]
        self.updated, self.rows = results[: at.op.carried], results[at.op.carried :]
        self.carried = [self._begin(*pair, 0) for pair in zip_longest(self.initial, self.updated)]
        self.stacks = [self._begin(*pair, 1) for pair in zip_longest(self.starts, self.rows)]
        self.temporary: list[int] = []

    def _begin(self, initial: Instruction, later: Instruction | None, axes: int) -> _Tensor:
        """A copy in a block. Past the first `axes`, a size that a step can change becomes a variable."""
        scope, block = self.scope, self.scope.names.block()
        _copy(scope, initial, into(block, self.at))
        pairs = zip(initial.dims[axes:], later.dims if later else initial.dims[axes:], strict=True)
        dims = (old if old == new else scope.variable("size", old) for old, new in pairs)
        return _Tensor(Location(block), (*initial.dims[:axes], *dims))

    def _block(self) -> int:
        self.temporary.append(self.scope.names.block())
        return self.temporary[-1]

    def schedule(self, emit: Emit) -> list[_Tensor]:
        scope, at, op = self.scope, self.at, self.op
        arguments = [*self.carried, *(_tensor(scope, x) for x in self.rest)]
        if isinstance(op, Scan):
            for index, x in enumerate(self.rest[: op.scanned]):
                row = scope.location(x).moved(self.count * x.shape.strides[0] * x.dtype.itemsize)
                arguments[op.carried + index] = _Tensor(row, x.dims[1:])
            inner = _enter(scope, at, op.body, arguments)
            self._step(inner, emit, None)
            condition = self.rest[0].dims[0] - self.count
        else:
            limit, proceed = _number(scope, at.inputs[0], "limit"), _number(scope, at.inputs[1], "proceed")
            going = scope.variable("proceed", proceed)
            counter = scope.reserve(self._block(), INT64.itemsize, at)
            inner = _enter(scope, at, op.body, [_Tensor(counter, ()), *arguments])
            if next(iter(op.body.parameters.values())).readers:
                inner.steps.append(Write(counter, self.count))
            self._step(inner, emit, going)
            condition = minimum(limit - self.count, going)
        inner.steps.append(Bind(self.count, self.count + 1))
        scope.steps.append(Repeat(at, condition, tuple(inner.steps)))
        scope.names.spare_blocks += self.temporary
        return [*self.carried, *(_Tensor(x.location, (self._height(x), *x.dims[1:])) for x in self.stacks)]

    def _height(self, stack: _Tensor) -> Size:
        return stack.dims[0] + self.count - self.first

    def _step(self, inner: Scope, emit: Emit, going: Dim | None) -> None:
        if self.fails:
            return emit(inner)
        blocks = [value.location.region for value in self.carried]
        parameters = list(inner.module.parameters.values())[self.controls // 2 :]
        unclaimed = dict(zip(parameters, blocks, strict=False))
        wanted, sources = list[tuple[Instruction, Destination]](), []
        for result in self.updated:
            root = inner.aliases.root[result]
            if root in unclaimed and result.shape.elements == root.shape.elements:  # passed on, or updated in place
                sources.append(unclaimed.pop(root))
            else:
                sources.append(self._block())
                wanted.append((result, into(sources[-1], self.at)))
        deliver(inner, emit, [*wanted, *zip(self.rows, map(self._next_row, self.stacks), strict=True)])
        if going:
            inner.steps.append(Bind(going, _number(inner, inner.module.results[0], "proceed")))
        for stack, row in zip(self.stacks, self.rows, strict=True):
            self._check_row(inner, stack, row.dims)
            _update(inner, stack.dims[1:], row.dims)
        for value, result in zip(self.carried, self.updated, strict=True):
            _update(inner, value.dims, result.dims)
        moves = [*zip(blocks, sources, strict=True)]
        moves += zip((block for block in sources if block not in blocks), unclaimed.values(), strict=True)
        if moves := [(block, source) for block, source in moves if block != source]:
            inner.steps.append(Exchange(*zip(*moves, strict=True)))
        return None

    def _next_row(self, stack: _Tensor) -> Destination:
        def destination(scope: Scope, size: Size) -> Location:
            filled = self._height(stack) * size
            return scope.reserve(stack.location.region, filled + size, self.at, kept=filled).moved(filled)

        return destination

    def _check_row(self, inner: Scope, stack: _Tensor, dims: Dims) -> None:
        """The first row may have any sizes."""
        later, complaint = minimum(self._height(stack), 1), "its steps give rows of two shapes, {} and {}"
        for old, new in zip(stack.dims[1:], dims, strict=True):
            if old != new:
                guard = Guard(later * old, "==", later * new, complaint, self.at.describe())
                inner.steps.append(Check(guard, shown=(stack.dims[1:], dims)))
