"""The thread pool, and the native loop that runs a table of steps on it.

A step's tasks are dealt out as one range for each thread, so a thread keeps meeting the same data. Whoever runs dry
steals from the far end of another's range, so a slow or sleeping thread holds nobody up. Workers spin briefly between
steps, and then sleep on CPython's own locks, which work on every platform and need no GIL.
"""

import ctypes
import os
import sys
import threading
import weakref
from contextlib import suppress
from functools import cache
from typing import Any

from fusile.ir.dtypes import INT32, INT64, UINT8
from fusile.runtime.blocks import aligned_bytes
from fusile.targets.cpu.codegen.function import Code, Function
from fusile.targets.cpu.codegen.isa import host_isa
from fusile.targets.cpu.codegen.jit import Library, objects_of
from fusile.targets.cpu.codegen.kernel import FRAME_ERROR
from fusile.targets.cpu.codegen.pointer import Pointer
from fusile.targets.cpu.codegen.value import Operand, Value

# The pool's memory is int64 words. What different threads write lies 128 bytes apart.
_LINE = 16
_GENERATION, _THREADS, _STOPPING = 0, 1, 2
_JOB = 3  # the step, the frame, the scratch memory, and each thread's share of that
_CALLERS_CORE = 7
_UNFINISHED = _LINE
_SEATS = 2 * _LINE
_RANGE, _ASLEEP, _LOCK = 0, 1, 2  # of a seat; a range is its next task plus its end times 2**32

# A step is its own length in words, its kernel's address, its number of tasks, and the kernel's arguments.
STEP_LENGTH, STEP_KERNEL, STEP_TASKS, STEP_ARGUMENTS = range(4)

_SPINS = 10_000  # a few hundred microseconds
_NAP_MICROSECONDS = 50
_KNOWS_CORES = sys.platform == "linux"
_ACQUIRE, _RELEASE = "PyThread_acquire_lock_timed", "PyThread_release_lock"


def _seat(pool: Pointer, thread: Operand) -> Pointer:
    return pool + (pool.function.index(thread) * _LINE + _SEATS)


def _sleep(k: Function, seat: Pointer, microseconds: int) -> None:
    k.call(_ACQUIRE, [(seat + _LOCK).load_pointer(), k.index(microseconds), k.constant(0, INT32)], "i32")


def _core(k: Function) -> Value:
    return Value(k, k.call("sched_getcpu", [], "i32"), INT32).convert(INT64)


def _run_task(k: Function, step: Pointer, frame: Pointer, task: Value, scratch: Pointer) -> None:
    k.invoke((step + STEP_KERNEL).load_pointer(), step + STEP_ARGUMENTS, frame, task, scratch)


@cache
def _work() -> Code:
    """Runs tasks until none is left. A job is read only after one of its tasks is claimed, so it is never stale."""
    k = Function(host_isa())
    pool, me = k.pointer_parameter(), k.integer_parameter()
    threads, finished = pool[_THREADS], k.var(0)
    with k.loop(threads) as distance, k.forever() as leave_if:
        tasks, own = _seat(pool, (me + distance) % threads) + _RANGE, distance.equals(0)
        word = tasks.atomic_load()
        first, end = word & 0xFFFFFFFF, word >> 32
        leave_if(first >= end)
        with k.when(tasks.compare_and_swap(word, own.select(word + 1, word - (1 << 32)))):
            step, frame = ((pool + (_JOB + at)).load_pointer(INT64) for at in range(2))
            scratch = (pool + (_JOB + 2)).load_pointer() + me * pool[_JOB + 3]
            _run_task(k, step, frame, own.select(first, end - 1), scratch)
            finished.value += 1
    with k.when(finished.value > 0):
        (pool + _UNFINISHED).atomic_update("sub", finished.value)
    return k.code()


@cache
def _announce() -> Code:
    """Starts a new generation, and wakes whoever sleeps."""
    k = Function(host_isa())
    pool = k.pointer_parameter()
    (pool + _GENERATION).atomic_update("add", 1)
    with k.loop(pool[_THREADS], start=1) as thread:
        asleep = _seat(pool, thread) + _ASLEEP
        with k.when(asleep.atomic_load() > 0), k.when(asleep.atomic_update("xchg", 0) > 0):
            if _KNOWS_CORES:
                (pool + _CALLERS_CORE).atomic_publish(_core(k))
            k.call(_RELEASE, [(_seat(pool, thread) + _LOCK).load_pointer()])
    return k.code()


@cache
def _serve() -> Code:
    """A worker's life. Returns -1 when it is dismissed, or the caller's core if it wakes up on that."""
    k = Function(host_isa())
    pool, me = k.pointer_parameter(), k.integer_parameter()
    seat, generation = _seat(pool, me), pool + _GENERATION
    with k.forever() as stop_if:
        seen = generation.atomic_load()
        stop_if((pool + _STOPPING).atomic_load() > 0)
        k.invoke(_work(), pool, me)
        spins = k.var(0)
        with k.forever() as leave_if:
            leave_if(generation.atomic_load() > seen)
            k.pause()
            spins.value += 1
            with k.when(spins.value > _SPINS):
                (seat + _ASLEEP).atomic_update("xchg", 1)
                with k.when(generation.atomic_load() > seen):
                    leave_if((seat + _ASLEEP).atomic_update("xchg", 0) > 0)  # or else a release is on its way
                _sleep(k, seat, -1)
                if _KNOWS_CORES:
                    core = _core(k)
                    with k.when(core.equals((pool + _CALLERS_CORE).atomic_load()) & (core >= 0)):
                        k.finish_with(core)
    k.finish_with(-1)
    return k.code()


@cache
def _drive() -> Code:
    """Runs `count` steps, alone if there is no pool. Returns the index of one that failed, or else -1."""
    k = Function(host_isa())
    table, count, frame = k.pointer_parameter(), k.integer_parameter(), k.pointer_parameter()
    scratch, share, pool = k.pointer_parameter(UINT8), k.integer_parameter(), k.pointer_parameter()
    cursor = k.var(0)
    with k.loop(count) as index:
        step = table + cursor.value
        cursor.value += step[STEP_LENGTH]
        tasks = step[STEP_TASKS]
        alone = pool.is_null() | (tasks <= 1)
        with k.when(alone), k.loop(tasks) as task:
            _run_task(k, step, frame, task, scratch)
        with k.when(~alone):
            for at, pointer in enumerate((step, frame, scratch)):
                (pool + (_JOB + at)).store_pointer(pointer)
            pool[_JOB + 3] = share
            _share_out(k, pool, tasks)
        with k.when((frame + FRAME_ERROR).atomic_load() > 0):
            frame[FRAME_ERROR] = 0
            k.finish_with(index)
    k.finish_with(-1)
    return k.code()


def _share_out(k: Function, pool: Pointer, tasks: Value) -> None:
    threads = pool[_THREADS]
    (pool + _UNFINISHED).atomic_publish(tasks)
    with k.loop(threads) as thread:
        first, end = ((tasks * (thread + at) + threads - 1) // threads for at in range(2))
        (_seat(pool, thread) + _RANGE).atomic_publish(first + (end << 32))
    k.invoke(_announce(), pool)
    k.invoke(_work(), pool, 0)
    spins = k.var(0)
    with k.forever() as leave_if:
        leave_if((pool + _UNFINISHED).atomic_load().equals(0))
        k.pause()
        spins.value += 1
        with k.when(spins.value > _SPINS):
            _sleep(k, _seat(pool, 0), _NAP_MICROSECONDS)  # a worker with a task may need this core


def pool_objects() -> dict[str, bytes]:
    return objects_of([_drive(), _serve()], host_isa())


class _Native:
    def __init__(self) -> None:
        self._library = Library(pool_objects(), python_api=[_ACQUIRE, _RELEASE])
        self.drive = self._library.function(_drive(), 6)
        self.serve = self._library.function(_serve(), 2)
        self.announce = self._library.function(_announce(), 1)


_native = cache(_Native)


def _python_api(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_allocate_lock = _python_api("PyThread_allocate_lock", ctypes.c_void_p)
_acquire_lock = _python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_free_lock = _python_api("PyThread_free_lock", None, ctypes.c_void_p)


class _Crew:
    """The workers of one process, and the memory that they share."""

    def __init__(self, threads: int, native: _Native) -> None:
        self.native = native
        self.process, self.busy = os.getpid(), threading.Lock()
        self.words = aligned_bytes((_SEATS + threads * _LINE) * 8).view(INT64)
        self.words[:], self.words[_THREADS] = 0, threads
        self.address = self.words.ctypes.data
        self.locks = [_allocate_lock() for _ in range(threads)]
        self.words[_SEATS + _LOCK :: _LINE] = self.locks
        for lock in self.locks:
            _acquire_lock(lock, 1)

    def start(self) -> None:
        with suppress(RuntimeError):  # the process may have no more threads; the others steal a missing one's tasks
            for me in range(1, len(self.locks)):
                threading.Thread(target=self._serve, args=(me,), name="fusile", daemon=True).start()

    def _serve(self, me: int) -> None:
        while (crowded := self.native.serve(self.address, me)) >= 0:
            # On a busy machine Linux keeps waking a worker beside its caller, where its spinning only harms.
            allowed = os.sched_getaffinity(0)
            with suppress(OSError):  # there may be no other core
                os.sched_setaffinity(0, allowed - {crowded})
                os.sched_setaffinity(0, allowed)

    def dismiss(self) -> None:
        if self.process == os.getpid():
            self.words[_STOPPING] = 1
            self.native.announce(self.address)

    def __del__(self) -> None:
        for lock in self.locks:  # each worker holds a reference until it has left
            _free_lock(lock)


class Pool:
    """Threads start at the first step that can use them, again after a fork, and end when the pool is dropped."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._native = _native()  # threads that start together may each make one, whose code lives as long as it does
        self._crews: dict[int, _Crew] = {}  # by process

    def run(self, table: int, count: int, frame: int, scratch: int, share: int, parallel: bool) -> int:
        """Returns the index of a step that failed, or else -1. While the workers are busy, a call runs alone."""
        if parallel and self.threads > 1:
            crew = self._crews.get(os.getpid()) or self._hire()
            if crew.busy.acquire(blocking=False):
                try:
                    return int(self._native.drive(table, count, frame, scratch, share, crew.address))
                finally:
                    crew.busy.release()
        return int(self._native.drive(table, count, frame, scratch, share, 0))

    def _hire(self) -> _Crew:
        """Of calls that arrive together, only one starts workers."""
        new = _Crew(self.threads, self._native)
        if (crew := self._crews.setdefault(new.process, new)) is new:
            weakref.finalize(self, crew.dismiss)
            crew.start()
        return crew
