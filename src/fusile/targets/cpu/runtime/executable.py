"""A compiled schedule, and the binding of a call's arrays to its frame."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fusile.ir.builtins import Parameter
from fusile.ir.capacity import room_beside
from fusile.ir.dims import value_of
from fusile.ir.dtypes import Array, DType
from fusile.ir.evaluate import check_room
from fusile.ir.module import Instruction
from fusile.ops.cache import Append
from fusile.runtime.blocks import expect_churn
from fusile.runtime.bodies import Body
from fusile.runtime.cancelling import WATCH
from fusile.runtime.executable import Destinations, Tracer
from fusile.runtime.host import host_steps_of
from fusile.runtime.schedule import Schedule
from fusile.targets.cpu.codegen.jit import Library
from fusile.targets.cpu.runtime import frame as words
from fusile.targets.cpu.runtime.attending import Attendant, Steps, laid_out
from fusile.targets.cpu.runtime.frame import region_word
from fusile.targets.cpu.runtime.workspace import Image, Threads, Workspace, address_of


class CpuExecutable:
    def __init__(
        self, schedule: Schedule, image: Image, library: Library, bodies: Mapping[int, Body], threads: Threads
    ) -> None:
        """`bodies` go by the identity of their modules."""
        self.module, self.schedule, self.image, self.library = schedule.module, schedule, image, library
        self.bodies, self.threads, self.steps = bodies, threads, Steps(schedule)
        self.run = library.function(image.run, 1)
        self.idle: list[Workspace] = []
        parameters = list(self.module.parameters.values())
        self.donated = [index for index, at in enumerate(parameters) if _may_be_shared(at)]
        self.inputs = [
            (index, region_word(region), None if at.shape.standard else at.shape.order)
            for index, (at, region) in enumerate(zip(parameters, schedule.inputs, strict=True))
            if region is not None
        ]
        results = list(zip(self.module.results, schedule.results, strict=True))
        self.supplied = [(at, region_word(where.region)) for at, (where, supplied) in results if where and supplied]
        self.places = [place for place, (_, supplied) in enumerate(schedule.results) if supplied]
        self.others = [
            (place, at, where, parameters.index(at.inputs[0]) if isinstance(at.op, Append) else None)
            for place, (at, (where, supplied)) in enumerate(results)
            if not supplied
        ]
        """Results that are copied, or else are the given argument, which is a stream's cache."""
        self.copies = any(index is None for *_, index in self.others)
        alike = {at.shape: at for at, _ in self.supplied}  # a decoder has many results of one shape
        counts = Counter(at.shape for at, _ in self.supplied)
        self.footprint = [(at, counts[shape]) for shape, at in alike.items()]
        self.kinds = [list(alike).index(at.shape) for at, _ in self.supplied]

    @property
    def host_steps(self) -> list[str]:
        return host_steps_of(self.schedule, self.bodies.values())

    def bind(self, sizes: Mapping[str, int]) -> Binding:
        return Binding(self, sizes)


def _may_be_shared(parameter: Instruction) -> bool:
    """Whether a caller's array is overwritten. A stream's cache is its own, and needs no check."""
    donated = isinstance(parameter.op, Parameter) and parameter.op.donated and parameter.shape.is_numeric
    return donated and not any(isinstance(reader.op, Append) for reader in parameter.readers)


class Binding:
    """An executable at given sizes."""

    def __init__(self, executable: CpuExecutable, sizes: Mapping[str, int]) -> None:
        self.executable, self.sizes = executable, sizes
        self.bytes = 0
        for at, copies in executable.footprint:
            self.bytes = check_room(at, sizes, copies, beside=self.bytes)
        expect_churn(self.bytes)
        dims = [tuple([value_of(dim, sizes) for dim in at.dims]) for at, _ in executable.footprint]
        pairs = zip(executable.supplied, executable.kinds, strict=True)
        self.outputs = [(dims[kind], at.dtype, word) for (at, word), kind in pairs]

    def __call__(
        self, arguments: Sequence[Any], tracer: Tracer | None = None, into: Destinations | None = None
    ) -> list[Any]:
        """Each line here costs a small model a few percent."""
        executable = self.executable
        if executable.donated:
            arguments = _with_exclusive(executable.donated, arguments)
        try:
            workspace = executable.idle.pop()
        except IndexError:
            workspace = Workspace(executable.schedule, executable.image, executable.library, executable.threads)
        frame = workspace.frame
        try:
            if workspace.sizes is not self.sizes:
                self._prepare(workspace)
            for index, word, order in executable.inputs:
                value = arguments[index]
                if order or not value.flags.c_contiguous:
                    value = laid_out(value, order)
                    arguments = [*arguments[:index], value, *arguments[index + 1 :]]
                frame[word] = address_of(value)
            results, make = [], self._drawing_on(into) if into else np.empty
            for dims, dtype, word in self.outputs:
                results.append(result := make(dims, dtype))
                frame[word] = address_of(result)
            if watch := WATCH.get():
                watch.reach(workspace.interrupt)
            if tracer or (status := executable.run(workspace.address)) or executable.copies:
                attendant = Attendant(executable.steps, executable.bodies, workspace, arguments, self.bytes)
                attendant.finish(executable.run, None if tracer else status, tracer)
            for place, at, location, cache in executable.others:
                results.insert(place, attendant.copy(at, location) if cache is None else arguments[cache])
            return results
        except BaseException:
            frame[words.RESUME] = frame[words.DEADLINE] = frame[words.TRACING] = 0
            raise
        finally:
            executable.idle.append(workspace)

    def _drawing_on(self, into: Destinations) -> Callable[[tuple[int, ...], DType], Array]:
        """Gives the supplied results their memory, one after another."""
        offers = map(into.get, self.executable.places)

        def make(dims: tuple[int, ...], dtype: DType) -> Array:
            offer = next(offers)
            if offer is None or (offer.shape, offer.dtype) != (dims, dtype) or not offer.flags.carray:
                return np.empty(dims, dtype)
            return offer

        return make

    def _prepare(self, workspace: Workspace) -> None:
        workspace.sizes = None
        for name, slot in self.executable.image.symbols.items():
            workspace.frame[slot] = self.sizes.get(name, 0)
        workspace.frame[words.ROOM] = room_beside(self.bytes)
        workspace.sizes = self.sizes


def _with_exclusive(donated: Sequence[int], arguments: Sequence[Any]) -> list[Any]:
    """A donated array can be overwritten only if it is writable, and no other input shares its memory."""
    arguments, arrays = list(arguments), [x for x in arguments if isinstance(x, np.ndarray)]
    for index in donated:
        x = arguments[index]
        if not x.flags.writeable or sum(np.may_share_memory(x, other) for other in arrays) > 1:
            arguments[index] = x.copy(order="K")
    return arguments
