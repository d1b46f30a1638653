"""One call of a compiled module."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from fusile.ir.builtins import Allocate, Buffer, Literal, OutputParameter, Parameter
from fusile.ir.dims import Symbol, static
from fusile.ir.dtypes import INT64, Array
from fusile.ir.evaluate import check_guards, compute, fresh_copy
from fusile.ir.guards import Guard
from fusile.ir.module import Instruction, Module
from fusile.ir.op import Op
from fusile.ir.shape import Shape
from fusile.runtime.executable import Event, Tracer
from fusile.targets.cpu.codegen.kernel import FRAME_REGIONS
from fusile.targets.cpu.pool import aligned_bytes
from fusile.targets.cpu.steps import NativeRun

if TYPE_CHECKING:
    from fusile.targets.cpu.executable import CpuExecutable

T = TypeVar("T")


class Workspace:
    """The frame and the memory of one call at a time, kept for the next."""

    def __init__(self, regions: Mapping[Instruction, int]) -> None:
        self.frame = np.zeros(FRAME_REGIONS + len(regions), INT64)
        self.frame_address = self.frame.ctypes.data
        self._blocks: dict[object, tuple[Array, int]] = {}
        for at, region in regions.items():
            if isinstance(at.op, Literal):
                self.frame[FRAME_REGIONS + region] = at.op.data.ctypes.data

    def block(self, owner: object, size: int) -> tuple[Array, int]:
        """At least `size` bytes, and their address. Room to grow saves a new block at each slightly larger size."""
        if (found := self._blocks.get(owner)) is None or len(found[0]) < size:
            memory = aligned_bytes(size + size // 2)
            found = self._blocks[owner] = memory, memory.ctypes.data
        return found


class Binding:
    """An executable at given sizes. It remembers what it has worked out from them."""

    def __init__(self, executable: CpuExecutable, sizes: Mapping[str, int], pending: list[Guard]) -> None:
        self.executable, self.sizes, self.pending = executable, sizes, pending
        self.known: dict[object, Any] = {}

    def __call__(self, arguments: Sequence[Any], tracer: Tracer | None = None) -> list[Any]:
        idle = self.executable.idle
        try:
            workspace = idle.pop()
        except IndexError:
            workspace = Workspace(self.executable.regions)
        try:
            return _Call(self, workspace, tracer).run(arguments)
        finally:
            idle.append(workspace)


class _Call:
    def __init__(self, binding: Binding, workspace: Workspace, tracer: Tracer | None) -> None:
        self.executable, self.known, self.pending = binding.executable, binding.known, binding.pending
        self.sizes, self.workspace, self.tracer = dict(binding.sizes), workspace, tracer
        self.values: dict[Instruction, Any] = {}

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        module = self.executable.module
        for parameter, value in zip(module.parameters.values(), arguments, strict=True):
            donated = isinstance(parameter.op, Parameter) and parameter.op.donated and type(value) is np.ndarray
            self._hold(parameter, _exclusive(value, arguments) if donated else value)
        for action in self.executable.schedule:
            if isinstance(action, NativeRun):
                self._run_kernels(action)
            elif isinstance(action.op, Buffer):
                self._allocate(action)
            else:
                began = time.perf_counter()
                self._run_on_host(action)
                self._trace(action, began)
        return self._results(module)

    def _derived(self, key: object, symbols: frozenset[Symbol], derive: Callable[[], T]) -> T:
        found: T | None = self.known.get(key)
        if found is None:
            found = derive()
            if not symbols & self.executable.late:
                self.known[key] = found
        return found

    def _shape(self, at: Instruction) -> Shape:
        found: Shape | None = self.known.get(at)
        return found or self._derived(at, at.shape.symbols, lambda: at.shape.substituted(self.sizes))

    def _op(self, at: Instruction) -> Op:
        return self._derived((at, Op), at.op.symbols, lambda: at.op.substituted(self.sizes))

    def _hold(self, at: Instruction, value: Any) -> None:
        """If kernels read `value`, it must lie as its shape says."""
        if (region := self.executable.regions.get(at)) is not None:
            if not (value if at.shape.standard else value.transpose(at.shape.order)).flags.c_contiguous:
                value, original = self._shape(at).empty(), value
                value[...] = original
            self.workspace.frame[FRAME_REGIONS + region] = value.ctypes.data
        self.values[at] = value

    def _allocate(self, at: Instruction) -> None:
        shape = self._shape(at)
        if isinstance(at.op, Allocate):
            memory, address = self.workspace.block(at, static(shape.bytes))
            self.values[at] = shape.view(memory)
        else:
            self.values[at] = memory = shape.empty()
            address = memory.ctypes.data
        if (region := self.executable.regions.get(at)) is not None:
            self.workspace.frame[FRAME_REGIONS + region] = address

    def _run_kernels(self, run: NativeRun) -> None:
        pool, table = self.executable.pool, self._derived(run, run.symbols, lambda: run.table(self.sizes))
        _, scratch = self.workspace.block(None, table.scratch_bytes * pool.threads)
        context = self.workspace.frame_address, scratch, table.scratch_bytes, table.parallel
        if self.tracer is None:
            if (failed := pool.run(table.address, len(run.steps), *context)) >= 0:
                self._explain_failure(run.steps[failed].instruction)
            return
        for step, start in zip(run.steps, run.starts, strict=True):
            began = time.perf_counter()
            if pool.run(table.address + 8 * start, 1, *context) >= 0:
                self._explain_failure(step.instruction)
            self._trace(step.instruction, began)

    def _trace(self, at: Instruction, began: float) -> None:
        if self.tracer:
            self.tracer(Event(at, self.sizes, time.perf_counter() - began, lambda: self._value(at)))

    def _explain_failure(self, at: Instruction) -> None:
        self._run_on_host(at)
        raise AssertionError(f"The kernel of {at.describe()} failed where NumPy does not.")

    def _run_on_host(self, at: Instruction) -> None:
        def call(body: Module, operands: Sequence[Any]) -> list[Any]:
            return self.executable.bodies[id(body)](operands, self.sizes)

        result = compute(at, [self._value(operand) for operand in at.inputs], self.sizes, call)
        if at.op.binds:
            self.pending = check_guards(self.pending, self.sizes)
        if not at.aliased:
            self._hold(at, result)

    def _value(self, at: Instruction) -> Any:
        """As NumPy sees it: the view, through any views in between, of the memory that holds it."""
        views = []
        while (at := self.executable.aliases.storage(at)) not in self.values and at.inputs:
            views.append(at)
            at = at.inputs[0]
        value = self.values[at] if at in self.values else at.op.evaluate()
        for view in reversed(views):
            value = np.asarray(self._op(view).evaluate(value))
        return value

    def _results(self, module: Module) -> list[Any]:
        """An output parameter goes to the caller as it is, but only once."""
        results, taken = [], set()
        for result in module.results:
            root, value = self.executable.aliases.root[result], self._value(result)
            results.append(value if isinstance(root.op, OutputParameter) and root not in taken else fresh_copy(value))
            taken.add(root)
        return results


def _exclusive(donated: Array, arguments: Sequence[Any]) -> Array:
    """A donated array can be overwritten only if it is writable, and no other input shares its memory."""
    sharers = sum(isinstance(other, np.ndarray) and np.may_share_memory(donated, other) for other in arguments)
    return donated if donated.flags.writeable and sharers <= 1 else donated.copy(order="K")
