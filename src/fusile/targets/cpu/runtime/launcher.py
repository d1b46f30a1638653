"""One call of a compiled module."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from fusile.ir.builtins import Allocate, Buffer, OutputParameter
from fusile.ir.dims import Symbol, static, value_of
from fusile.ir.evaluate import check_guards, check_room, compute, fresh_copy
from fusile.ir.guards import Guard
from fusile.ir.module import Instruction, Module
from fusile.ir.op import Op
from fusile.ir.shape import Shape
from fusile.ops.cache import Append
from fusile.runtime.blocks import expect_churn
from fusile.runtime.executable import Event, Tracer
from fusile.targets.cpu.codegen.kernel import FRAME_REGIONS
from fusile.targets.cpu.runtime.shortcut import Shortcut
from fusile.targets.cpu.runtime.steps import NativeRun
from fusile.targets.cpu.runtime.workspace import Workspace, address_of

if TYPE_CHECKING:
    from fusile.targets.cpu.runtime.executable import CpuExecutable

T = TypeVar("T")


def footprint(module: Module, late: frozenset[Symbol]) -> list[tuple[Instruction, int]]:
    """Of the buffers whose sizes are known as a call starts, one of each shape, and how many there are of it."""
    buffers = [at for at in module if isinstance(at.op, Allocate | OutputParameter) and not at.op.symbols & late]
    counts = Counter(at.shape for at in buffers)
    return [(at, counts[shape]) for shape, at in {at.shape: at for at in buffers}.items()]


class Binding:
    """An executable at given sizes. It remembers what it has worked out from them."""

    def __init__(self, executable: CpuExecutable, sizes: Mapping[str, int], pending: list[Guard]) -> None:
        self.executable, self.sizes, self.pending = executable, sizes, pending
        self.known: dict[object, Any] = {}
        self.bytes = 0
        for buffer, copies in executable.footprint:
            self.bytes = check_room(buffer, sizes, copies, beside=self.bytes)
        results = ((at.shape, copies) for at, copies in executable.footprint if isinstance(at.op, OutputParameter))
        expect_churn(sum(value_of(shape.bytes, sizes) * copies for shape, copies in results))
        self.shortcut = executable.plain and Shortcut(executable.plain, sizes)

    def __call__(self, arguments: Sequence[Any], tracer: Tracer | None = None) -> list[Any]:
        executable = self.executable
        if executable.donated:
            arguments = _with_exclusive(executable.donated, arguments)
        try:
            workspace = executable.idle.pop()
        except IndexError:
            workspace = Workspace(executable.regions)
        try:
            if self.shortcut and not tracer and (results := self.shortcut.run(arguments, workspace)) is not None:
                return results
            workspace.prepared_for = None
            return _Call(self, workspace, tracer).run(arguments)
        finally:
            executable.idle.append(workspace)


class _Call:
    def __init__(self, binding: Binding, workspace: Workspace, tracer: Tracer | None) -> None:
        self.executable, self.known, self.pending = binding.executable, binding.known, binding.pending
        self.sizes, self.workspace, self.tracer = dict(binding.sizes), workspace, tracer
        self.values: dict[Instruction, Any] = {}
        self.bytes = binding.bytes

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        module = self.executable.module
        for parameter, value in zip(module.parameters.values(), arguments, strict=True):
            self._hold(parameter, value)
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
            self.workspace.frame[FRAME_REGIONS + region] = address_of(value)
        self.values[at] = value

    def _allocate(self, at: Instruction) -> None:
        if at.op.symbols & self.executable.late:
            self.bytes = check_room(at, self.sizes, beside=self.bytes)
        shape = self._shape(at)
        if isinstance(at.op, Allocate):
            memory, address = self.workspace.block(at, static(shape.bytes))
            self.values[at] = shape.view(memory)
        else:
            self.values[at] = memory = shape.empty()
            address = address_of(memory)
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
        """An output parameter goes to the caller as it is, but only once; so does a stream's cache."""
        results, taken = [], set()
        for result in module.results:
            root, value = self.executable.aliases.root[result], self._value(result)
            own = isinstance(result.op, Append) or (isinstance(root.op, OutputParameter) and root not in taken)
            results.append(value if own else fresh_copy(value))
            taken.add(root)
        return results


def _with_exclusive(donated: Sequence[int], arguments: Sequence[Any]) -> list[Any]:
    """A donated array can be overwritten only if it is writable, and no other input shares its memory."""
    arguments, arrays = list(arguments), [x for x in arguments if isinstance(x, np.ndarray)]
    for index in donated:
        x = arguments[index]
        if not x.flags.writeable or sum(np.may_share_memory(x, other) for other in arrays) > 1:
            arguments[index] = x.copy(order="K")
    return arguments
