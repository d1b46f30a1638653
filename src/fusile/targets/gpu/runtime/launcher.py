"""One call of a compiled module."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fusile.ir.builtins import Buffer, Return
from fusile.ir.dims import all_static, value_of
from fusile.ir.evaluate import check_guards, compute, fresh_copy
from fusile.ir.guards import Guard
from fusile.ir.module import Instruction, Module
from fusile.ops.cache import Append, CacheFull
from fusile.ops.custom import Custom
from fusile.ops.memory import CopyFromDevice, CopyToDevice
from fusile.runtime.executable import Event, Tracer
from fusile.targets.gpu.codegen.value import TYPES
from fusile.targets.gpu.runtime.custom import compute_on_device, is_device_custom
from fusile.targets.gpu.runtime.device import DeviceTensor
from fusile.targets.gpu.runtime.steps import KernelRun, Step
from fusile.targets.gpu.runtime.tuning import in_turn

if TYPE_CHECKING:
    from fusile.targets.gpu.runtime.executable import GpuExecutable

_REMEMBERED_VIEWS = 4096


def call(
    executable: GpuExecutable,
    sizes: Mapping[str, int],
    pending: list[Guard],
    arguments: Sequence[Any],
    tracer: Tracer | None = None,
) -> list[Any]:
    """Calls take turns: on the host by a lock, and on the device by waiting for the stream of the one before."""
    workspace = executable.workspace
    with workspace.lock, executable.device.turn(workspace.last_stream, workspace.blocks.values()) as stream:
        workspace.last_stream = stream
        return _Call(executable, sizes, pending, tracer).run(arguments)


class _Call:
    def __init__(
        self, executable: GpuExecutable, sizes: Mapping[str, int], pending: list[Guard], tracer: Tracer | None
    ) -> None:
        self.executable, self.device, self.workspace = executable, executable.device, executable.workspace
        self.sizes, self.pending, self.tracer = dict(sizes), pending, tracer
        self.values: dict[Instruction, Any] = {}
        """What lies outside the arenas: NumPy's values, and device tensors that belong to this call."""

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        module = self.executable.module
        self.values.update(zip(module.parameters.values(), arguments, strict=True))
        for action in self.executable.schedule:
            if isinstance(action, KernelRun):
                self._run_kernels(action)
            elif isinstance(action.op, Buffer):
                self.workspace.reserve(action, value_of(action.dims[0], self.sizes), action.shape.dynamic)
            elif isinstance(action.op, CopyToDevice):
                self._in_arena(action).assign(self.values[action.inputs[0]])
            elif isinstance(action.op, CopyFromDevice):
                self.values[action] = self._copy_out(action)
            else:
                self._run_in_python(action)
        return self._results(module)

    def _in_arena(self, at: Instruction) -> DeviceTensor:
        views = self.workspace.views
        key: Hashable = (at, *self.sizes.items())
        if key not in views:
            if len(views) >= _REMEMBERED_VIEWS:
                views.clear()
            block, offset = self.executable.location(at)
            shape = at.shape.substituted(self.sizes)
            views[key] = self.device.view(self.workspace.blocks[block], value_of(offset, self.sizes), shape)
        view: DeviceTensor = views[key]
        return view

    def _copy_out(self, at: Instruction) -> Any:
        """A stream's cache stays on the device, as do results without `offload_copy`."""
        [source] = at.inputs
        stays = _is_cache(at) or not self.executable.offload_copy
        if stays and all(isinstance(reader.op, Return) for reader in at.readers):
            return self._in_arena(source).copy()
        return np.asarray(self._in_arena(source))

    def _run_kernels(self, run: KernelRun) -> None:
        for at in run.appends:
            assert isinstance(at.op, Append)
            needed = value_of(at.op.start + at.inputs[1].dims[at.op.axis], self.sizes)
            if needed > value_of(at.dims[at.op.axis], self.sizes):
                raise CacheFull(needed)
        prepared = self.workspace.prepared(run, self.sizes)
        if self.tracer:
            for step, launch in prepared.launches.items():
                self._trace(step.instruction, self.device.elapsed(launch), self._in_arena)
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

    def _report_fault(self, steps: Sequence[Step]) -> None:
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
                compute(at, stand_ins, self.sizes, self._call_body)
        raise AssertionError("A kernel failed where NumPy does not.")

    def _call_body(self, body: Module, operands: Sequence[Any]) -> list[Any]:
        return self.executable.bodies[id(body)](operands, self.sizes)

    def _run_in_python(self, at: Instruction) -> None:
        began = time.perf_counter()
        if isinstance(at.op, Custom) and is_device_custom(at):
            self.values[at] = compute_on_device(at.op, [self._in_arena(x) for x in at.inputs], self.device)
        else:
            self.values[at] = compute(at, [self._on_host(x) for x in at.inputs], self.sizes, self._call_body)
        if at.op.binds:
            self.pending = check_guards(self.pending, self.sizes)
        self._trace(at, time.perf_counter() - began, self._on_host)

    def _trace(self, at: Instruction, seconds: float, find: Callable[[Instruction], Any]) -> None:
        if self.tracer:
            self.tracer(Event(at, self.sizes, seconds, lambda: _fetched(find(at))))

    def _on_host(self, at: Instruction) -> Any:
        """As NumPy sees it. An allocation that the host reads is an array of its own."""
        views = []
        while at not in self.values and at.viewed:
            views.append(at)
            at = at.viewed
        if at not in self.values:
            self.values[at] = (
                at.shape.substituted(self.sizes).empty() if isinstance(at.op, Buffer) else at.op.evaluate()
            )
        value = _fetched(self.values[at])
        for view in reversed(views):
            value = np.asarray(view.op.substituted(self.sizes).evaluate(value))
        return value

    def _results(self, module: Module) -> list[Any]:
        """A copy from the device goes to the caller as it is, but only once."""
        results: list[Any] = []
        taken = set()
        for at in module.results:
            own = isinstance(at.op, CopyFromDevice) and at not in taken
            value = self.values[at] if own else fresh_copy(self._on_host(at))
            taken.add(at)
            if not self.executable.offload_copy and at.dtype in TYPES and not _is_cache(at):
                value = (value if isinstance(value, DeviceTensor) else self.device.upload(value)).tensor
            results.append(value)
        return results


def _is_cache(result: Instruction) -> bool:
    return isinstance(result.op, CopyFromDevice) and isinstance(result.inputs[0].op, Append)


def _fetched(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, DeviceTensor) else value
