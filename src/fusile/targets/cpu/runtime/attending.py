"""What Python does when the native function returns before its end: host calls, tracing, and errors."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from fusile.errors import FusileError
from fusile.ir.builtins import Buffer, Place
from fusile.ir.capacity import check_memory
from fusile.ir.dims import value_of
from fusile.ir.dtypes import Array
from fusile.ir.evaluate import check_room, fresh_copy
from fusile.ir.guards import WrongGuess
from fusile.ir.module import Instruction
from fusile.ir.shape import Order
from fusile.ops.views import inverse_order
from fusile.runtime.bodies import Body
from fusile.runtime.cancelling import poll
from fusile.runtime.executable import Event, Tracer, together
from fusile.runtime.host import Host, suspect
from fusile.runtime.schedule import Check, HostCall, Launch, Location, Reserve, Schedule, Step, walk
from fusile.targets.cpu.runtime import frame as words
from fusile.targets.cpu.runtime.frame import Status, region_word
from fusile.targets.cpu.runtime.workspace import Workspace, address_of


def laid_out(value: Array, order: Order | None) -> Array:
    """Packed with its axes in this order, by default the standard one; `value` itself if it is."""
    if order is None:
        return np.asarray(value, order="C")
    return np.asarray(value.transpose(order), order="C").transpose(inverse_order(order))


class Steps:
    """A schedule's steps by their numbers, which most calls never need."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule

    @cached_property
    def numbered(self) -> list[tuple[Step, tuple[Instruction, ...]]]:
        return list(walk(self.schedule.steps))


class Attendant:
    def __init__(
        self, steps: Steps, bodies: Mapping[int, Body], workspace: Workspace, arguments: Sequence[Any], beside: int
    ) -> None:
        """The results that the caller supplies take `beside` bytes."""
        self.steps, self.workspace, self.frame, self.beside = steps, workspace, workspace.frame, beside
        values = dict(zip(steps.schedule.module.parameters.values(), arguments, strict=True))
        self.host = Host(workspace.view, bodies, values)

    def finish(self, run: Callable[[int], int], status: int | None, tracer: Tracer | None) -> None:
        """Goes on from `status`, or else begins."""
        self.frame[words.TRACING] = tracer is not None  # an interrupt may have set it
        while status != Status.DONE:
            began = time.perf_counter()
            status = run(self.workspace.address) if status is None else status
            seconds = time.perf_counter() - began
            if status != Status.DONE:
                step, around = self.steps.numbered[self.frame[words.STEP]]
                try:
                    self._attend(Status(status), step, seconds, tracer)
                except WrongGuess as wrong:
                    suspect(wrong, around)
                    raise
                status = None
        self.frame[words.TRACING] = 0

    def _attend(self, status: Status, step: Step, seconds: float, tracer: Tracer | None) -> None:
        poll()
        if status == Status.PAUSED:
            return
        sizes = self.workspace.known_sizes()
        if status in (Status.NO_MEMORY, Status.TOO_LARGE):
            self._refuse(step, sizes)
        if status == Status.FAILED:
            assert isinstance(step, Check | Launch)
            self.host.explain(step, sizes)
        assert isinstance(step, HostCall | Launch)
        if isinstance(step, HostCall):
            began, sizes = time.perf_counter(), {name: sizes[name] for name in step.known}
            self._call(step, sizes)
            seconds = time.perf_counter() - began
        if tracer:
            results = step.results if isinstance(step, Launch) else [(step.instruction, step.result)]
            tracer(
                Event(step.instruction, sizes, seconds, lambda: together(self.host.value(*x, sizes) for x in results))
            )

    def _call(self, step: HostCall, sizes: dict[str, int]) -> None:
        at, result = step.instruction, self.host.call(step, sizes)
        for dim in at.op.binds:
            self.workspace.bind(dim.name, sizes[dim.name])
        if not at.aliased:
            if step.result:
                result = _as_shaped(result, at, sizes)
                self.frame[region_word(step.result.region)] = address_of(result)
            self.host.values[at] = result

    def _refuse(self, step: Step, sizes: Mapping[str, int]) -> NoReturn:
        if isinstance(step, Reserve):
            _check_reservation(step, sizes, self.beside + self.frame[words.TAKEN])
        for at, _ in step.tensors if isinstance(step, Launch) else ():
            check_room(at, sizes, copies=0)
        raise MemoryError("a size is beyond this machine")

    def copy(self, at: Instruction, location: Location | None) -> Any:
        sizes = self.workspace.known_sizes()
        if location:
            check_room(at, sizes)
        return fresh_copy(self.host.value(at, location, sizes))


def _as_shaped(value: Array, at: Instruction, sizes: Mapping[str, int]) -> Array:
    """Kernels will read it as its shape says."""
    if at.shape.packed:
        return laid_out(value, None if at.shape.standard else at.shape.order)
    home = at.shape.substituted(sizes).empty()
    home[...] = value
    return home


def _check_reservation(step: Reserve, sizes: Mapping[str, int], beside: int) -> None:
    """An arena has no node of its own, so its tensors are asked first."""
    for at in [at for at in step.owner.readers if isinstance(at.op, Place)] or [step.owner]:
        if isinstance(at.op, Buffer):
            check_room(at, sizes)
    try:
        check_memory(beside + value_of(step.size, sizes))
    except FusileError as error:
        named = (at for at in (step.owner, *step.owner.readers) if at.origins)
        raise FusileError(f"{next(named, step.owner).describe()}: {error}.") from None
