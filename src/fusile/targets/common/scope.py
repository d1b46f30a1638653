"""The state of scheduling: the regions of the whole call, and the steps and symbols of one module in it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from fusile.ir.builtins import Literal, OutputParameter, Place
from fusile.ir.dims import Dim, Size, symbols
from fusile.ir.guards import Guard
from fusile.ir.module import Instruction, Module
from fusile.passes.memory.aliases import Aliases
from fusile.runtime.schedule import Bind, Check, HostCall, Launch, Location, Reserve, Step


@dataclass
class Names:
    """Hands out regions, and symbols that no model has."""

    regions: int = 0
    literals: list[tuple[Instruction, int]] = field(default_factory=list)
    spare_blocks: list[int] = field(default_factory=list)  # of loops and branches whose results are dead
    _numbers: Callable[[], int] = field(default_factory=lambda: itertools.count().__next__)

    def region(self) -> int:
        self.regions += 1
        return self.regions - 1

    def block(self) -> int:
        return self.spare_blocks.pop() if self.spare_blocks else self.region()

    def symbol(self, role: str) -> Dim:
        return Dim(f"#{role}{self._numbers()}")


Destination = Callable[["Scope", Size], Location]
"""Emits what makes room for so many bytes of a result, and tells where that is."""


class Scope:
    def __init__(self, module: Module, names: Names, known: Iterable[str]) -> None:
        self.module, self.names, self.aliases = module, names, Aliases.of(module)
        self.known = set(known) - {""}  # a sequence's items have sizes without names
        self.steps: list[Step] = []
        self.homes: dict[Instruction, Location] = {}
        """Where the owners of memory lie."""
        self.held: set[Instruction] = set()
        """The owners whose values Python has."""
        self.destinations: dict[Instruction, Destination] = {}
        """For the buffers that results fill."""
        self._pending = list(module.guards)

    def location(self, value: Instruction) -> Location:
        """An input or a literal gets its region when it is first asked for."""
        root, offset = self.aliases.root[value], self.aliases.offset[value] * value.dtype.itemsize
        if isinstance(root.op, Place):
            return self.location(root.inputs[0]).moved(root.op.start + offset)
        if root not in self.homes:
            self.homes[root] = Location(self.names.region())
            if isinstance(root.op, Literal):
                self.names.literals.append((root, self.homes[root].region))
        return self.homes[root].moved(offset)

    def location_for_host(self, value: Instruction) -> Location | None:
        root = self.aliases.root[value]
        return None if root in self.held or isinstance(root.op, Literal) else self.location(value)

    def buffer_filled_by(self, result: Instruction) -> Instruction | None:
        root = self.aliases.root[result]
        whole = result.shape.standard and result.shape.elements == root.shape.elements
        return root if isinstance(root.op, OutputParameter) and whole else None

    def host_call(self, at: Instruction, result: Location | None = None) -> HostCall:
        return HostCall(at, result, tuple(map(self.location_for_host, at.inputs)), tuple(sorted(self.known)))

    def knows(self, *sizes: Size) -> bool:
        return all(symbol.name in self.known for symbol in symbols(*sizes))

    def reserve(self, block: int, size: Size, owner: Instruction, kept: Size = 0) -> Location:
        """Goes before the run of launches that it stands in, so as not to split that."""
        place = len(self.steps)
        while place and isinstance(self.steps[place - 1], Launch):
            place -= 1
        self.steps.insert(place, Reserve(block, size, owner, kept))
        return Location(block)

    def bind(self, symbol: Dim, value: Size) -> None:
        self.steps.append(Bind(symbol, value))
        self.known.add(symbol.name)

    def variable(self, role: str, value: Size) -> Dim:
        self.bind(symbol := self.names.symbol(role), value)
        return symbol

    def check_range(self, symbol: Dim, inspection: HostCall | None = None) -> None:
        complaint = "a size is out of its range, since {} is above {}"
        if symbol.min or inspection:
            self.steps.append(Check(Guard(symbol.min, "<=", symbol, complaint, symbol.name), inspection))
        if symbol.max is not None:
            self.steps.append(Check(Guard(symbol, "<=", symbol.max, complaint, symbol.name), inspection))

    def settle(self, pairs: Iterable[tuple[Size, Size]], owner: Instruction) -> None:
        """Of declared and actual sizes, binds the declared ones that are new symbols, and checks the others."""
        others = []
        for declared, actual in pairs:
            if isinstance(declared, Dim) and not declared.name:
                continue
            if isinstance(declared, Dim) and not self.knows(declared):
                self.bind(declared, actual)
                self.check_range(declared)
            elif declared != actual:
                others.append(Guard(actual, "==", declared, "a size is {} where it declares {}", owner.describe()))
        self._pending = [*others, *self._pending]
        self.check_guards()

    def check_guards(self) -> None:
        """Those whose symbols have values by now."""
        pending, self._pending = self._pending, []
        for guard in pending:
            if self.knows(guard.left, guard.right):
                self.steps.append(Check(guard))
            else:
                self._pending.append(guard)
