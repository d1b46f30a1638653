"""One call: Python walks the schedule, and the values stay on the device."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusile.ir.dims import Size, all_static, value_of
from fusile.ir.dtypes import INT64, UINT8, Array
from fusile.ir.evaluate import compute, evaluate
from fusile.ir.guards import WrongGuess
from fusile.ir.module import Instruction
from fusile.ir.shape import Shape
from fusile.ops.custom import Custom
from fusile.ops.memory import CopyFromDevice, CopyToDevice
from fusile.runtime.bodies import Body
from fusile.runtime.cancelling import poll
from fusile.runtime.executable import Event, Tracer, together
from fusile.runtime.host import Host, Sizes, suspect
from fusile.runtime.schedule import (
    Bind,
    Check,
    Exchange,
    HostCall,
    Location,
    Read,
    Reserve,
    Schedule,
    Step,
    Transport,
    Write,
)
from fusile.targets.gpu.runtime.custom import compute_on_device, is_device_custom
from fusile.targets.gpu.runtime.device import DeviceTensor, Work
from fusile.targets.gpu.runtime.steps import KernelRun, KernelStep
from fusile.targets.gpu.runtime.workspace import Workspace

_REMEMBERED_VIEWS = 4096


class Rounds(NamedTuple):
    """A `Repeat` whose launches are in runs."""

    instruction: Instruction
    condition: Size
    body: Sequence[Action]


class Fork(NamedTuple):
    """A `Choose` whose launches are in runs."""

    instruction: Instruction
    condition: Size
    then: Sequence[Action]
    otherwise: Sequence[Action]


Action: TypeAlias = Step | KernelRun | Rounds | Fork


class Interpreter:
    def __init__(
        self,
        schedule: Schedule,
        workspace: Workspace,
        bodies: Mapping[int, Body],
        sizes: Sizes,
        arguments: Sequence[Any],
        tracer: Tracer | None,
    ) -> None:
        self.schedule, self.workspace, self.device = schedule, workspace, workspace.device
        self.sizes, self.tracer = dict(sizes), tracer
        self._unchecked: dict[KernelRun, Sizes] = {}
        """The runs whose lookups may have met a bad index, with their sizes."""
        self._await_lookups: Work = lambda: None
        values = dict(zip(schedule.module.parameters.values(), arguments, strict=True))
        self.host = Host(self._on_host, bodies, values, _fetched)
        results = zip(schedule.module.results, schedule.results, strict=True)
        self._shadows = {
            where.region: np.empty(self._value(at.shape.bytes), UINT8)
            for at, (where, own) in results
            if where and own and where.region not in workspace.lent
        }
        """A buffer that the host writes is read by kernels only through a copy, so it need not be on the device."""

    def _value(self, size: Size) -> int:
        return value_of(size, self.sizes)

    def finish(self, actions: Sequence[Action]) -> None:
        """A bad index takes the place of any later error, which it may have caused."""
        try:
            self.run(actions)
        finally:
            self._check_lookups()

    def run(self, actions: Sequence[Action]) -> None:
        for action in actions:
            match action:
                case KernelRun():
                    self._run_kernels(action)
                case HostCall():
                    self._call_host(action)
                case Reserve(block, size, _, kept):
                    self.workspace.reserve(block, self._value(size), not isinstance(size, int), self._value(kept))
                case Bind(symbol, value):
                    self.sizes[symbol.name] = self._value(value)
                case Read(symbol, source, dtype):
                    self.sizes[symbol.name] = int(self._download(self.tensor(source, Shape(dtype, []))))
                case Write(target, value):
                    self.tensor(target, Shape(INT64, [])).assign(np.array(self._value(value), INT64))
                case Check(guard):
                    if not guard.holds(self.sizes):
                        self.host.explain(action, self.sizes)
                case Exchange(blocks, sources):
                    self.workspace.exchange(blocks, sources)
                case Transport(target, source, size):
                    self.tensor(target, span := Shape(UINT8, [size])).assign(self.tensor(source, span))
                case Rounds(at, condition, body):
                    while self._value(condition) > 0:
                        self._run_within(at, body)
                case Fork(at, condition, then, otherwise):
                    self._run_within(at, then if self._value(condition) > 0 else otherwise)

    def _run_within(self, at: Instruction, body: Sequence[Action]) -> None:
        poll()
        try:
            self.run(body)
        except WrongGuess as wrong:
            suspect(wrong, [at])
            raise

    def tensor(self, location: Location | None, shape: Shape) -> DeviceTensor:
        assert location
        views, (memory, offset) = self.workspace.views, self.workspace.locate(location.region)
        offset += self._value(location.offset)
        if location.region in self.workspace.lent:
            return self.device.view(memory, offset, shape.substituted(self.sizes))
        key: Hashable = (id(memory), offset, shape, *[self.sizes[symbol.name] for symbol in shape.symbols])
        if key not in views:
            if len(views) >= _REMEMBERED_VIEWS:
                views.clear()
            views[key] = self.device.view(memory, offset, shape.substituted(self.sizes))
        view: DeviceTensor = views[key]
        return view

    def _on_host(self, location: Location, shape: Shape, sizes: Sizes) -> Array:
        region, offset = location
        if region in self.workspace.blocks and len(self._shadows.get(region, ())) < len(self.workspace.blocks[region]):
            self._shadows[region] = np.empty(len(self.workspace.blocks[region]), UINT8)
        return shape.substituted(sizes).view(self._shadows[region], value_of(offset, sizes))

    def _call_host(self, step: HostCall) -> None:
        at, values, began = step.instruction, self.host.values, time.perf_counter()
        if isinstance(at.op, CopyToDevice):
            x = at.inputs[0]
            self.tensor(step.result, at.shape).assign(
                values[x] if x in values else self.host.value(x, step.operands[0], self.sizes)
            )
            return
        if isinstance(at.op, CopyFromDevice):
            values[at] = self._download(self.tensor(step.operands[0], at.input_shapes[0]))
            return
        poll()
        self._check_lookups()
        if isinstance(at.op, Custom) and is_device_custom(at):
            result = compute_on_device(at.op, list(map(self.tensor, step.operands, at.input_shapes)), self.device)
        else:
            result = self.host.call(step, sizes := {name: self.sizes[name] for name in step.known})
            self.sizes |= sizes
        values[at] = result
        self._trace(at, time.perf_counter() - began, lambda: result)

    def _download(self, tensor: DeviceTensor) -> Array:
        array = np.asarray(tensor)
        self._check_lookups()  # they have finished by now
        return array

    def _run_kernels(self, run: KernelRun) -> None:
        run.check_room(self.sizes)
        if run in self._unchecked:  # in a loop, and perhaps at other sizes
            self._check_lookups()
        graph = self.workspace.prepared(run, self.sizes)
        if self.tracer:
            for step, launch in zip(run.steps, graph.launches, strict=True):
                if launch:
                    self._trace(step.instruction, self.device.elapsed(launch), partial(self._written_by, step))
        else:
            graph.run(self.device)
        if run.lookups:
            self._unchecked[run], self._await_lookups = dict(self.sizes), self.device.mark()

    def _written_by(self, step: KernelStep) -> Any:
        return together(map(np.asarray, map(self.tensor, step.tensors, step.instruction.result_shapes)))

    def _check_lookups(self) -> None:
        """The operands may be gone by now, so NumPy words the error from stand-ins that hold the bad index."""
        runs, self._unchecked = self._unchecked, {}
        if not runs:
            return
        self._await_lookups()
        if not self.workspace.faults.any():
            return
        words = self.workspace.faults.copy()
        self.workspace.faults[:] = 0
        for step, sizes in ((step, sizes) for run, sizes in runs.items() for step in run.lookups):
            at = step.instruction
            faults = words[step.faults :][: 2 * len(at.inputs)].reshape(-1, 2)
            if faults.any():
                shapes = (shape.substituted(sizes) for shape in at.input_shapes)
                stand_ins = [
                    np.broadcast_to(index.astype(x.dtype), all_static(x.dims))
                    for x, index in zip(shapes, faults[:, 1], strict=True)
                ]
                compute(at, stand_ins, dict(sizes), evaluate)
        raise AssertionError("A kernel failed where NumPy does not.")

    def _trace(self, at: Instruction, seconds: float, find: Callable[[], Any]) -> None:
        if self.tracer:
            self.tracer(Event(at, dict(self.sizes), seconds, lambda: _fetched(find())))


def _fetched(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, DeviceTensor) else value
