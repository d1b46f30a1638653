"""The module, which orders and edits instructions."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fusile.errors import FusileError
from fusile.ir.builtins import Allocate, Literal, Parameter, Return
from fusile.ir.dims import Size, Symbol
from fusile.ir.guards import Guard
from fusile.ir.op import Instruction, Op, Origin, is_undecided
from fusile.ir.printer import format_module
from fusile.ir.shape import Shape

__all__ = ["Instruction", "Module", "Origin", "ancestors"]


class Module:
    """Instructions in the order in which they run. A module is closed: it reads nothing but its parameters."""

    def __init__(self) -> None:
        self._ring = Instruction(Return())  # stands before the first instruction and after the last
        self._ring._next = self._ring._previous = self._ring
        self.parameters: dict[str, Instruction] = {}
        self.guards: dict[Guard, None] = {}  # they outlive the instructions that brought them

    def __iter__(self) -> Iterator[Instruction]:
        """The instructions as of now, so that the module may be edited meanwhile."""
        instructions, at = [], self._ring._next
        while at is not self._ring:
            instructions.append(at)
            at = at._next
        return iter(instructions)

    def add_parameter(self, name: str, shape: Shape) -> Instruction:
        if not isinstance(name, str) or not isinstance(shape, Shape):
            raise FusileError("add_parameter takes a name and a Shape.")
        if name in self.parameters:
            raise FusileError(f"There is a parameter called {name!r} already.")
        return self.insert(Parameter(name, shape.named_after(name))())

    def add_literal(self, data: ArrayLike) -> Instruction:
        try:
            return self.insert(Literal(np.array(data))())
        except ValueError as error:
            raise FusileError(f"add_literal takes an array: {error}") from None

    def add_allocation(self, shape: Shape, space: str = "host") -> Instruction:
        return self.add_instruction(Allocate(shape, space))

    def add_instruction(self, op: Op, *inputs: Instruction) -> Instruction:
        """Appends `op` on `inputs`; before the return, if there is one."""
        if not isinstance(op, Op):
            raise FusileError(f"add_instruction takes an operator from `make_op`, not {op!r}.")
        self._check_members(inputs)
        try:
            return self.insert(op(*inputs))
        except (FusileError, TypeError, AttributeError) as error:  # the last two come from ill-typed attributes
            raise FusileError(f"Error in compute_shape of: {op.name}: {error}") from error

    def add_return(self, results: Iterable[Instruction]) -> Instruction:
        results = [results] if isinstance(results, Instruction) else list(results)
        self._check_members(results)
        if self._ending:
            raise FusileError("This module has a return already.")
        return self.insert(Return()(*results))

    def _check_members(self, instructions: Iterable[object]) -> None:
        for instruction in instructions:
            if not isinstance(instruction, Instruction) or instruction.module is not self:
                raise FusileError(f"{instruction!r} is not an instruction of this module.")

    @property
    def _ending(self) -> Instruction | None:
        last = self._ring._previous
        return last if last is not self._ring and isinstance(last.op, Return) else None

    @property
    def results(self) -> tuple[Instruction, ...]:
        """What the module returns; without a return, its last instruction."""
        last = self._ring._previous
        return last.inputs if isinstance(last.op, Return) else (last,)

    def seal(self) -> Instruction:
        """The return, which is made explicit if it was not."""
        return self._ending or self.add_return(self.results)

    def donate(self, names: Collection[str]) -> None:
        """Lets these parameters, and no others, be overwritten."""
        for name, parameter in self.parameters.items():
            parameter.op = Parameter(name, parameter.shape, donated=name in names)

    def assume(self, guard: Guard) -> None:
        if is_undecided(guard):
            self.guards.setdefault(guard)

    @property
    def explicit_guards(self) -> list[Guard]:
        """The guards that do not follow from the present instructions."""
        implied = {guard for instruction in self for guard in instruction.guards}
        return [guard for guard in self.guards if guard not in implied]

    def insert(
        self, instruction: Instruction, before: Instruction | None = None, origins: tuple[Origin, ...] = ()
    ) -> Instruction:
        """Takes in a new instruction, and the new ones that it reads. Those without origins get `origins`."""
        self._adopt(instruction, before or self._ending or self._ring, origins)
        return instruction

    def _adopt(self, root: Instruction, before: Instruction, origins: tuple[Origin, ...]) -> list[Instruction]:
        adopted = ancestors(root, stop=lambda instruction: instruction.module is self)
        for instruction in adopted:
            if instruction.module is not None:
                raise FusileError(f"{instruction!r} belongs to another module.")
            instruction.module, instruction.origins = self, instruction.origins or origins
            _link(instruction, before)
            for operand in instruction.inputs:
                operand.readers[instruction] = None
            for guard in instruction.guards:
                self.guards.setdefault(replace(guard, source=instruction.describe()))
            if isinstance(instruction.op, Parameter):
                self.parameters[instruction.op.label] = instruction
        return adopted

    def replace(self, old: Instruction, new: Instruction) -> None:
        """Makes the readers of `old` read `new`, which moves up if it stands too late, and drops `old`."""
        self._check_members([old, new])
        _check_interchangeable(old, new)
        instructions = list(self)
        later = set(instructions[instructions.index(old) + 1 :])
        needed = ancestors(new, stop=lambda instruction: instruction not in later)
        if instructions[-1] is not new:
            self.seal()
        anchor = old
        for instruction in needed:
            _unlink(instruction)
            _link(instruction, anchor._next)
            anchor = instruction
        self._redirect(old, new, [reader for reader in old.readers if reader not in needed])

    def substitute(self, old: Instruction, new: Instruction) -> list[Instruction]:
        """`replace` for passes: `new` is not yet in the module, or stands before `old`. Returns what was taken in."""
        _check_interchangeable(old, new)
        self.seal()
        readers = list(old.readers)
        adopted = self._adopt(new, old._next, old.origins)
        self._redirect(old, new, readers)
        return adopted

    def _redirect(self, old: Instruction, new: Instruction, readers: Sequence[Instruction]) -> None:
        for reader in readers:
            reader.inputs = tuple([new if operand is old else operand for operand in reader.inputs])
            del old.readers[reader]
            new.readers[reader] = None
        if new.shape != old.shape:
            _update_shapes(readers)
        if not old.readers and old is not new and not isinstance(old.op, Parameter):
            self.remove(old)

    def set_inputs(self, instruction: Instruction, inputs: Iterable[Instruction]) -> None:
        """Changes an instruction's operands, and brings the strides of all that follows up to date."""
        for operand in instruction.inputs:
            operand.readers.pop(instruction, None)
        instruction.inputs = tuple(inputs)
        for operand in instruction.inputs:
            operand.readers[instruction] = None
        _update_shapes([instruction])

    def remove(self, unread: Instruction) -> None:
        """Drops an instruction that nothing reads, and whatever only it read."""
        pending = [unread]
        while pending:
            instruction = pending.pop()
            _unlink(instruction)
            instruction.module = None
            for operand in dict.fromkeys(instruction.inputs):
                del operand.readers[instruction]
                if not operand.readers and not operand.op.essential:
                    pending.append(operand)

    def remove_unread(self) -> None:
        self.seal()
        for instruction in self:
            if instruction.module and not instruction.readers and not instruction.op.essential:
                self.remove(instruction)

    def after(self, instruction: Instruction) -> Instruction:
        """The next instruction, as a place to insert before."""
        return instruction._next

    def move(self, instruction: Instruction, before: Instruction) -> None:
        if instruction is not before:
            _unlink(instruction)
            _link(instruction, before)

    def copy(self, change: Callable[[Op], Op] = lambda op: op, sizes: Mapping[str, Size] | None = None) -> Module:
        """An independent module, with `change` applied to each operator and then `sizes` put in for their symbols.

        Literals share their data. A guard that `sizes` break remains, for a call to report.
        """
        clone, clones = Module(), dict[Instruction, Instruction]()
        for old in self:
            try:
                new = change(old.op).substituted(sizes or {})(*(clones[operand] for operand in old.inputs))
            except FusileError as error:
                raise FusileError(f"{old.describe()}: {error}.") from error
            clones[old] = clone.insert(new, origins=old.origins)
        clone.parameters = {name: clones[old] for name, old in self.parameters.items()}  # arguments go by this order
        for guard in self.explicit_guards:
            if not (fitted := guard.substituted(sizes or {})).verdict():
                clone.guards.setdefault(fitted)
        return clone

    def substituted(self, values: Mapping[str, Size]) -> Module:
        return self.copy(sizes=values)

    def take_over(self, other: Module) -> None:
        """Becomes `other`, which must not be used afterwards."""
        self.__dict__, other.__dict__ = other.__dict__, self.__dict__
        for instruction in self:
            instruction.module = self

    def __del__(self) -> None:
        """Undoes the cycles, so that weights are freed now, and not when the collector next looks at old objects."""
        for instruction in (*self, self._ring):
            instruction.readers.clear()
            del instruction._next, instruction._previous

    def __reduce__(self) -> tuple[Any, ...]:
        """A flat list, where following the links would recurse once for each instruction."""
        place = {instruction: index for index, instruction in enumerate(self)}
        steps = [(at.op, [place[operand] for operand in at.inputs], at.origins) for at in place]
        return _rebuilt, (steps, list(self.parameters), self.guards)

    @property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*(at.op.symbols for at in self), *(guard.symbols for guard in self.guards))

    def _structure(self) -> Hashable:
        body = [instruction for instruction in self if not isinstance(instruction.op, Return)]
        place = {instruction: index for index, instruction in enumerate(body)}
        steps = tuple((instruction.op, *map(place.get, instruction.inputs)) for instruction in body)
        return steps, tuple(map(place.get, self.results))

    def __eq__(self, other: object) -> bool:
        """The same instructions in the same order. Where they came from does not count."""
        if self is other or not isinstance(other, Module):
            return self is other
        return self._structure() == other._structure() and set(self.explicit_guards) == set(other.explicit_guards)

    def __hash__(self) -> int:
        """For a module that is an attribute of an operator, and so no longer changes."""
        return hash(self._structure())

    def __str__(self) -> str:
        return format_module(self)


def _rebuilt(
    steps: Iterable[tuple[Op, list[int], tuple[Origin, ...]]], parameters: list[str], guards: dict[Guard, None]
) -> Module:
    module, made = Module(), list[Instruction]()
    for op, places, origins in steps:
        made.append(module.insert(op(*(made[place] for place in places)), origins=origins))
    module.parameters, module.guards = {name: module.parameters[name] for name in parameters}, dict(guards)
    return module


def _update_shapes(changed: Iterable[Instruction]) -> None:
    stale = dict.fromkeys(changed)
    while stale:
        del stale[at := next(iter(stale))]
        if (shape := at.op.infer(*at.input_shapes)) != at.shape:
            at.shape = shape
            stale |= at.readers


def ancestors(root: Instruction, stop: Callable[[Instruction], bool] = lambda _: False) -> list[Instruction]:
    """`root` and all that it depends on, short of those that `stop` picks, with operands before their readers."""
    ordered: dict[Instruction, None] = {}
    pending = [(root, False)]
    while pending:
        instruction, expanded = pending.pop()
        if expanded:
            ordered[instruction] = None
        elif instruction not in ordered and not stop(instruction):
            pending.append((instruction, True))
            pending.extend((operand, False) for operand in reversed(instruction.inputs))
    return list(ordered)


def _check_interchangeable(old: Instruction, new: Instruction) -> None:
    sizes = (Guard(a, "==", b) for a, b in zip(old.dims, new.dims, strict=True) if a != b)
    if (old.dtype, old.shape.rank) != (new.dtype, new.shape.rank) or any(size.verdict() is False for size in sizes):
        raise FusileError(f"{new!r} cannot replace {old!r}: only the strides may differ.")


def _link(instruction: Instruction, before: Instruction) -> None:
    instruction._previous, instruction._next = before._previous, before
    before._previous._next = before._previous = instruction


def _unlink(instruction: Instruction) -> None:
    instruction._previous._next, instruction._next._previous = instruction._next, instruction._previous


def copy_of_constant(root: Instruction) -> Instruction | None:
    """`root` and all that it reads, ready for another module; None if it depends on more than literals."""
    needed = ancestors(root)
    if not all(at.op.pure and not at.op.symbols for at in needed):
        return None
    clones: dict[Instruction, Instruction] = {}
    for at in needed:
        clones[at] = at.reading(*(clones[operand] for operand in at.inputs))
    return clones[root]
