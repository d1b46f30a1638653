"""One call: Python walks the schedule, and the values stay on the device."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusile.ir.builtins import Return
from fusile.ir.dims import Size, all_static, value_of
from fusile.ir.dtypes import INT64, UINT8, Array
from fusile.ir.evaluate import compute, evaluate, fresh_copy
from fusile.ir.guards import WrongGuess
from fusile.ir.module import Instruction
from fusile.ir.shape import Shape
from fusile.ops.cache import Append, CacheFull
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
from fusile.targets.gpu.codegen.value import TYPES
from fusile.targets.gpu.runtime.custom import compute_on_device, is_device_custom
from fusile.targets.gpu.runtime.device import DeviceTensor
from fusile.targets.gpu.runtime.steps import KernelRun, KernelStep
from fusile.targets.gpu.runtime.tuning import in_turn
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
        offload_copy: bool,
        sizes: Sizes,
        arguments: Sequence[Any],
        tracer: Tracer | None,
    ) -> None:
        self.schedule, self.workspace, self.device = schedule, workspace, workspace.device
        self.offload_copy, self.sizes, self.tracer = offload_copy, dict(sizes), tracer
        values = dict(zip(schedule.module.parameters.values(), arguments, strict=True))
        self.host = Host(self._on_host, bodies, values, _fetched)
        results = zip(schedule.module.results, schedule.results, strict=True)
        self._shadows = {
            where.region: np.empty(self._value(at.shape.bytes), UINT8) for at, (where, own) in results if where and own
        }
        """A buffer that the host writes is read by kernels only through a copy, so it need not be on the device."""

    def _value(self, size: Size) -> int:
        return value_of(size, self.sizes)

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
                    self.sizes[symbol.name] = int(np.asarray(self._tensor(source, Shape(dtype, []))))
                case Write(target, value):
                    self._tensor(target, Shape(INT64, [])).assign(np.array(self._value(value), INT64))
                case Check(guard):
                    if not guard.holds(self.sizes):
                        self.host.explain(action, self.sizes)
                case Exchange(blocks, sources):
                    self.workspace.exchange(blocks, sources)
                case Transport(target, source, size):
                    self._tensor(target, span := Shape(UINT8, [size])).assign(self._tensor(source, span))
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

    def _tensor(self, location: Location | None, shape: Shape) -> DeviceTensor:
        assert location
        views, (memory, offset) = (
            self.workspace.views,
            self.workspace.place(location.region, self._value(location.offset)),
        )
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
            self._tensor(step.result, at.shape).assign(
                values[x] if x in values else self.host.value(x, step.operands[0], self.sizes)
            )
            return
        if isinstance(at.op, CopyFromDevice):
            values[at] = self._copy_out(at, self._tensor(step.operands[0], at.input_shapes[0]))
            return
        poll()
        if isinstance(at.op, Custom) and is_device_custom(at):
            result = compute_on_device(at.op, list(map(self._tensor, step.operands, at.input_shapes)), self.device)
        else:
            result = self.host.call(step, sizes := {name: self.sizes[name] for name in step.known})
            self.sizes |= sizes
        values[at] = result
        self._trace(at, time.perf_counter() - began, lambda: result)

    def _copy_out(self, at: Instruction, tensor: DeviceTensor) -> Any:
        """A stream's cache stays on the device, as do results without `offload_copy`."""
        stays = _is_cache(at) or not self.offload_copy
        return tensor.copy() if stays and all(isinstance(x.op, Return) for x in at.readers) else np.asarray(tensor)

    def _run_kernels(self, run: KernelRun) -> None:
        for at in run.appends:
            assert isinstance(at.op, Append)
            needed = self._value(at.op.start + at.inputs[1].dims[at.op.axis])
            if needed > self._value(at.dims[at.op.axis]):
                raise CacheFull(needed)
        prepared = self.workspace.prepared(run, self.sizes)
        if self.tracer:
            for step, launch in prepared.launches.items():
                self._trace(step.instruction, self.device.elapsed(launch), partial(self._written_by, step))
        elif prepared.has_run and prepared.launches:
            prepared.replay = prepared.replay or self.device.capture(in_turn([*prepared.launches.values()]))
            prepared.replay()
        else:  # many sizes never come again, as in a decoder
            in_turn([*prepared.launches.values()])()
            prepared.has_run = True
        if prepared.may_fail:
            self.device.synchronize()
            if self.workspace.faults.any():
                self._report_fault(run.steps)

    def _written_by(self, step: KernelStep) -> Any:
        return together(map(np.asarray, map(self._tensor, step.tensors, step.instruction.result_shapes)))

    def _report_fault(self, steps: Sequence[KernelStep]) -> None:
        """The operands may be gone by now, so NumPy words the error from stand-ins that hold the bad index."""
        words = self.workspace.faults.copy()
        self.workspace.faults[:] = 0
        for step in steps:
            at = step.instruction
            faults = words[step.faults :][: 2 * len(at.inputs)].reshape(-1, 2)
            if faults.any():
                shapes = (shape.substituted(self.sizes) for shape in at.input_shapes)
                stand_ins = [
                    np.broadcast_to(index.astype(x.dtype), all_static(x.dims))
                    for x, index in zip(shapes, faults[:, 1], strict=True)
                ]
                compute(at, stand_ins, self.sizes, evaluate)
        raise AssertionError("A kernel failed where NumPy does not.")

    def _trace(self, at: Instruction, seconds: float, find: Callable[[], Any]) -> None:
        if self.tracer:
            self.tracer(Event(at, dict(self.sizes), seconds, lambda: _fetched(find())))

    def results(self) -> list[Any]:
        """A copy from the device goes to the caller as it is, but only once."""
        results: list[Any] = []
        taken = set()
        for at, (location, _) in zip(self.schedule.module.results, self.schedule.results, strict=True):
            own = isinstance(at.op, CopyFromDevice) and at not in taken
            value = self.host.values[at] if own else fresh_copy(self.host.value(at, location, self.sizes))
            taken.add(at)
            if not self.offload_copy and at.dtype in TYPES and not _is_cache(at):
                value = (value if isinstance(value, DeviceTensor) else self.device.upload(value)).tensor
            results.append(value)
        return results


def _is_cache(result: Instruction) -> bool:
    return isinstance(result.op, CopyFromDevice) and isinstance(result.inputs[0].op, Append)


def _fetched(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, DeviceTensor) else value
