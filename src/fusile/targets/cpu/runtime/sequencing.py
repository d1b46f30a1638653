"""A schedule as one native function, `status run(frame)`.

Launches are rows of a table, since calls to hundreds of kernels would be slow to compile. A row names slots of the
frame, which hold the values of its formulas. It returns for a host call, and now and then within a loop so that
Python sees Ctrl-C. As all state is in the frame, the next call simply jumps to where it left off.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import assert_never

import numpy as np

from fusile.ir.dims import Expr, Size, ceil_divide
from fusile.ir.dtypes import INT64
from fusile.runtime.schedule import (
    Bind,
    Check,
    Choose,
    Exchange,
    HostCall,
    Launch,
    Location,
    Read,
    Repeat,
    Reserve,
    Schedule,
    Step,
    Transport,
    Write,
    in_runs,
    walk,
)
from fusile.targets.cpu.codegen.function import Code, Function
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.pointer import Pointer
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.kernels.writing import CompiledKernel
from fusile.targets.cpu.runtime import frame as words
from fusile.targets.cpu.runtime.arithmetic import Arithmetic
from fusile.targets.cpu.runtime.frame import Status, region_word
from fusile.targets.cpu.runtime.support import free_blocks, grow_block, launch_rows
from fusile.targets.cpu.runtime.system import system_of
from fusile.targets.cpu.runtime.workspace import Image

_PAGE = 4096  # threads' scratch memory lies apart by this, out of reach of each other's prefetchers
_PAUSE_EVERY = 100  # milliseconds


class _Resumable(Function):
    """A function that can be entered in the middle. No register's value lives across such a place."""

    def __init__(self, isa: Isa) -> None:
        super().__init__(isa)
        self.frame = self.pointer_parameter()
        self._entrances = [self._label()]

    def entrance(self, before: Callable[[int], None]) -> None:
        """`before` gets its number, and emits what leads up to it."""
        before(len(self._entrances))
        self._entrances.append(label := self._label())
        self._jump(label, label)

    def code(self) -> Code:
        cases = " ".join(f"i64 {number}, label %{label}" for number, label in enumerate(self._entrances))
        with self.at_entry():
            self.do(f"switch {self.frame[words.RESUME]}, label %{self._entrances[0]} [{cases}]\n{self._entrances[0]}:")
        return super().code()


def sequence(schedule: Schedule, kernel_of: Callable[[Launch], CompiledKernel], isa: Isa) -> tuple[Image, list[Code]]:
    """Also returns the functions to link, but for the kernels."""
    writer = _Writer(schedule, kernel_of, isa)
    writer.emit(schedule.steps)
    writer.frame[words.RESUME] = writer.frame[words.DEADLINE] = 0
    codes = [writer.k.code(), free_blocks(isa)]
    template = np.zeros(writer.first_slot + len(writer.slots), INT64)
    for key, slot in writer.slots.items():
        template[slot] = key if isinstance(key, int) else 0
    table = np.array(writer.table, INT64)
    return Image(codes[0].name, codes[1].name, table, template, writer.symbols, writer.kernels), codes


class _Writer:
    def __init__(self, schedule: Schedule, kernel_of: Callable[[Launch], CompiledKernel], isa: Isa) -> None:
        self.k, self.kernel_of = _Resumable(isa), kernel_of
        self.frame, self.system = self.k.frame, system_of(self.k)
        self.numbers = {id(step): number for number, (step, _) in enumerate(walk(schedule.steps))}
        self.first_slot = region_word(schedule.regions)
        self.slots: dict[Hashable, int] = {}
        self.symbols: dict[str, int] = {}
        self.kernels: dict[str, int] = {}
        self.table: list[int] = []
        for name in sorted({symbol.name for at in schedule.module.parameters.values() for symbol in at.shape.symbols}):
            self._symbol(name)
        self._forget()

    def _slot(self, key: Hashable) -> int:
        return self.slots.setdefault(key, self.first_slot + len(self.slots))

    def _symbol(self, name: str) -> int:
        return self.symbols.setdefault(name, self._slot(("symbol", name)))

    def _forget(self) -> None:
        """Wherever paths meet, or a symbol has changed."""
        self.sizes = Arithmetic(self.frame, self.table, self._slot, self._symbol)

    def _bind(self, name: str, value: Value) -> None:
        self.frame[self._symbol(name)] = value
        self._forget()

    def _stop(self, step: Step, status: Status | Value) -> None:
        self.frame[words.STEP] = self.numbers[id(step)]
        self.k.finish_with(status)

    def _checked(self, step: Step, *values: Value) -> Sequence[Value]:
        if (fault := self.sizes.take_fault()) is not None:
            with self.k.when(fault):
                self._stop(step, Status.TOO_LARGE)
        return values

    def _pointer(self, location: Location) -> Pointer:
        return (self.frame + region_word(location.region)).load_pointer() + self.sizes(location.offset)

    def emit(self, steps: Sequence[Step]) -> None:
        for step in in_runs(steps):
            if isinstance(step, list):
                self._launch(step)
            else:
                self._emit(step)

    def _emit(self, step: Step) -> None:
        k, frame, sizes = self.k, self.frame, self.sizes
        match step:
            case Bind(symbol, value):
                self._bind(symbol.name, *self._checked(step, sizes(value)))
            case Read(symbol, source, dtype):
                pointer = self._pointer(source).cast(dtype)
                self._checked(step)
                self._bind(symbol.name, pointer.load().convert(INT64))
            case Write(target, value):
                self._pointer(target).cast(INT64).store(*self._checked(step, sizes(value)))
            case Check(guard):
                left, right = self._checked(step, sizes(guard.left), sizes(guard.right))
                with k.when(~left.equals(right) if guard.relation == "==" else left > right):
                    self._stop(step, Status.FAILED)
            case Reserve(block, size, _, kept):
                self._reserve(step, region_word(block), *self._checked(step, sizes.measure(size), sizes(kept)))
            case Exchange(blocks, sources):
                memories = [(frame + region_word(source)).load(words.REGION_WORDS) for source in sources]
                for block, memory in zip(blocks, memories, strict=True):
                    (frame + region_word(block)).store(memory)
            case Transport(target, source, size):
                self.system.copy(self._pointer(target), self._pointer(source), *self._checked(step, sizes(size)))
            case HostCall():
                for name in (*step.known, *(dim.name for dim in step.instruction.op.binds)):
                    self._symbol(name)
                self._leave(step, Status.HOST_CALL)
            case Repeat(_, condition, body):
                self._forget()
                with k.forever() as leave_if:
                    leave_if(self._checked(step, self.sizes(condition))[0] <= 0)
                    self.emit(body)
                    self._pause(step)
                self._forget()
            case Choose(_, condition, then, otherwise):
                frame[taken := self._slot(("choice", id(step)))] = self._checked(step, sizes(condition))[0]
                for wanted, body in ((Value.__gt__, then), (Value.__le__, otherwise)):
                    self._forget()
                    with k.when(wanted(frame[taken], 0)):
                        self.emit(body)
                self._forget()
            case Launch():
                self._launch([step])
            case _:
                assert_never(step)

    def _reserve(self, step: Step, word: int, size: Value, kept: Value) -> None:
        block = self.frame + word
        with self.k.when(block[words.CAPACITY] <= size.at_least(0)):
            status = self.k.invoke(grow_block(self.k.isa), self.frame, block, size.at_least(0), kept)
            with self.k.when(status > 0):
                self._stop(step, status)

    def _leave(self, step: Step, status: Status) -> None:
        def leave(entrance: int) -> None:
            self.frame[words.RESUME] = entrance
            self._stop(step, status)

        self.k.entrance(leave)
        self._forget()

    def _pause(self, step: Step) -> None:
        now, deadline = self.system.milliseconds(), self.frame[words.DEADLINE]
        with self.k.when(now >= deadline):
            self.frame[words.DEADLINE] = now + _PAUSE_EVERY
            with self.k.when(deadline > 0):
                self._leave(step, Status.PAUSED)

    def _launch(self, run: Sequence[Launch]) -> None:
        k, frame, rows = self.k, self.frame, list[int]()

        def slot(size: Size) -> int:
            return self.sizes.measured_slot(size) if isinstance(size, Expr) else self._slot(int(size))

        kernels = list(map(self.kernel_of, run))
        for step, kernel in zip(run, kernels, strict=True):
            address = self.kernels.setdefault(kernel.code.name, self._slot(kernel.code.name))
            tensors = (word for _, (region, offset) in step.tensors for word in (region_word(region), slot(offset)))
            row = [self.numbers[id(step)], address, slot(kernel.tasks), *tensors, *map(slot, kernel.sizes)]
            rows += [1 + len(row), *row]
        scratches = dict.fromkeys(kernel.scratch_bytes for kernel in kernels)
        [share] = self._checked(run[0], self.sizes.measure(*(ceil_divide(size, _PAGE) * _PAGE for size in scratches)))
        start = len(self.table)
        self.table += rows
        with k.when(share > frame[words.SHARE]):
            scratch = share.at_most(frame[words.ROOM]) * frame[words.THREADS]
            self._reserve(run[0], words.SCRATCH, scratch, k.index(0))
            frame[words.SHARE] = share

        def begin(entrance: int) -> None:
            frame[words.CURSOR], frame[words.RESUME] = start, entrance

        k.entrance(begin)
        self._forget()
        status = k.invoke(launch_rows(k.isa), frame, len(self.table))
        with k.when(status > 0):
            k.finish_with(status)
