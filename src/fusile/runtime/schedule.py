"""What one call of a lowered module does, step by step, as plain data that every target runs.

A *region* is a piece of memory, known by its number. The caller supplies those of inputs and of some results, a literal
or a host call brings its own, and all others are *blocks*, which `Reserve` makes and grows. Sizes are formulas over
symbols. The inputs' shapes give the first of those, and steps bind the others, again and again in a loop.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple, TypeAlias

from fusile.ir.dims import Dim, Size
from fusile.ir.dtypes import DType
from fusile.ir.guards import Guard
from fusile.ir.module import Instruction, Module
from fusile.ir.shape import Dims
from fusile.ops.memory import operands_of, results_of


class Location(NamedTuple):
    region: int
    offset: Size = 0  # in bytes

    def moved(self, distance: Size) -> Location:
        return Location(self.region, self.offset + distance)


class Bind(NamedTuple):
    symbol: Dim
    value: Size


class Read(NamedTuple):
    """Binds a symbol to an integer or a boolean in memory."""

    symbol: Dim
    source: Location
    dtype: DType


class Write(NamedTuple):
    """Stores a size as an int64."""

    target: Location
    value: Size


class Check(NamedTuple):
    """Ends the call unless the guard holds. That is a wrong guess, which another variant may mend."""

    guard: Guard
    inspection: HostCall | None = None  # does the same in NumPy, and so words the error
    shown: tuple[Dims, ...] = ()  # fill the complaint in the place of the guard's sides, if no variant can help


class Reserve(NamedTuple):
    """Makes a block large enough. If it has to move, only its first `kept` bytes come along."""

    block: int
    size: Size
    owner: Instruction
    kept: Size = 0


class Exchange(NamedTuple):
    """Each of the blocks takes over the memory of its source. The sources are the same blocks in another order."""

    blocks: tuple[int, ...]
    sources: tuple[int, ...]


class Transport(NamedTuple):
    """Copies bytes."""

    target: Location
    source: Location
    size: Size


class Launch(NamedTuple):
    instruction: Instruction
    operands: tuple[Location, ...]  # of all its inputs, buffers too

    @property
    def results(self) -> list[tuple[Instruction, Location]]:
        at = self.instruction
        return [(x, self.operands[at.inputs.index(at.aliased if x is at else x)]) for x in results_of(at)]

    @property
    def sources(self) -> list[tuple[Instruction, Location]]:
        return list(zip(operands_of(self.instruction), self.operands, strict=False))

    @property
    def tensors(self) -> list[tuple[Instruction, Location]]:
        """What the kernel is given."""
        return [*self.results, *self.sources]


class HostCall(NamedTuple):
    """Python computes an instruction. What has no location is a value that Python holds."""

    instruction: Instruction
    result: Location | None
    operands: tuple[Location | None, ...]
    known: tuple[str, ...]  # the symbols that have values by now


class Repeat(NamedTuple):
    """Runs the body while the condition is above zero."""

    instruction: Instruction
    condition: Size
    body: tuple[Step, ...]


class Choose(NamedTuple):
    instruction: Instruction
    condition: Size
    then: tuple[Step, ...]
    otherwise: tuple[Step, ...]


Step: TypeAlias = Bind | Read | Write | Check | Reserve | Exchange | Transport | Launch | HostCall | Repeat | Choose


class Result(NamedTuple):
    location: Location | None
    supplied: bool  # it is all of a region, which the caller allocates beforehand and keeps


class Schedule(NamedTuple):
    module: Module
    steps: tuple[Step, ...]
    regions: int
    inputs: tuple[int | None, ...]  # the region of each parameter that is read by its address
    literals: tuple[tuple[Instruction, int], ...]  # with their regions
    results: tuple[Result, ...]


def walk(steps: Sequence[Step], around: tuple[Instruction, ...] = ()) -> Iterator[tuple[Step, tuple[Instruction, ...]]]:
    """Each step, with the loops and branches around it. A step's number is its place in this order."""
    for step in steps:
        yield step, around
        if isinstance(step, Repeat):
            yield from walk(step.body, (*around, step.instruction))
        elif isinstance(step, Choose):
            yield from walk((*step.then, *step.otherwise), (*around, step.instruction))


def launches(schedule: Schedule) -> list[Launch]:
    return [step for step, _ in walk(schedule.steps) if isinstance(step, Launch)]


def host_calls(schedule: Schedule) -> list[HostCall]:
    return [step for step, _ in walk(schedule.steps) if isinstance(step, HostCall)]


def in_runs(steps: Sequence[Step]) -> Iterator[Step | list[Launch]]:
    """The steps, with consecutive launches as one list: a table on the CPU, a graph on the GPU."""
    for _, members in groupby(steps, key=lambda step: isinstance(step, Launch)):
        group = list(members)
        yield from [run] if (run := [step for step in group if isinstance(step, Launch)]) else group
