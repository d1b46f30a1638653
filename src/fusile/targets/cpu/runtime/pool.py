"""The workers that all calls of a process share, and the code that shares a launch's tasks with them.

A launch's tasks are dealt out as a range for each seat, so a thread keeps meeting the same data. The caller takes the
first seat, and offers each other to an idle worker. Whoever runs dry steals from the far end of another's range, and
the caller withdraws the offers that nobody took, so a slow, busy or sleeping worker holds nobody up. A worker starts at
its first offer, spins briefly after each, and then sleeps.
"""

import ctypes
import mmap
import os
import sys
from functools import cache

from fusile.ir.dtypes import INT64
from fusile.targets.cpu.codegen.function import Code, Function
from fusile.targets.cpu.codegen.isa import Isa, host_isa
from fusile.targets.cpu.codegen.jit import Library, objects_of
from fusile.targets.cpu.codegen.pointer import Pointer
from fusile.targets.cpu.codegen.value import Operand, Value
from fusile.targets.cpu.runtime import frame as words
from fusile.targets.cpu.runtime.frame import LINE
from fusile.targets.cpu.runtime.system import BELL_WORDS, address, system_of

MAX_WORKERS = 1024

# The pool is a line that holds the workers' routine, and then a desk for each worker.
_ROUTINE = 0
_MAILBOX, _CALLERS_CORE, _THREAD, _BELL, DESK_WORDS = 0, 1, 2, LINE, LINE + BELL_WORDS
# A mailbox holds one of these, or the address of a seat on offer, which is odd once the worker has taken it.
_DISMISSED, _UNBORN, _IDLE, _ASLEEP, _STILLBORN = range(-1, 4)
# A seat's range is its next task plus its end times 2**32. `_DESK` is the worker's that it was offered to.
_RANGE, _NUMBER, _SEATED, _ROW, _FRAME, _DESK = range(6)

_SPINS = 10_000  # a few hundred microseconds


def run_task(k: Function, row: Pointer, frame: Pointer, task: Value, previous: Value, seat: Operand) -> None:
    scratch = (frame + words.SCRATCH).load_pointer() + frame[words.SHARE] * seat
    k.invoke((frame + row[words.ROW_KERNEL]).load_pointer(), row + words.ROW_ARGUMENTS, frame, task, scratch, previous)


@cache
def _work(isa: Isa) -> Code:
    """Runs tasks until none is left."""
    k = Function(isa)
    seat = k.pointer_parameter()
    me, seated, row, frame = seat[_NUMBER], seat[_SEATED], *((seat + at).load_pointer(INT64) for at in (_ROW, _FRAME))
    previous = k.var(-1)
    with k.loop(seated) as distance, k.forever() as leave_if:
        tasks, own = seat + (((me + distance) % seated - me) * LINE + _RANGE), distance.equals(0)
        word = tasks.atomic_load()
        first, end = word & 0xFFFFFFFF, word >> 32
        leave_if(first >= end)
        with k.when(tasks.compare_and_swap(word, own.select(word + 1, word - (1 << 32)))):
            run_task(k, row, frame, task := own.select(first, end - 1), previous.value, me)
            previous.value = task
    return k.code()


@cache
def serve(isa: Isa) -> Code:
    """A worker's life."""
    k = Function(isa)
    desk, system = k.pointer_parameter(), system_of(k)
    mailbox, spins = desk + _MAILBOX, k.var(0)
    with k.forever() as end_if:
        letter = mailbox.atomic_load()
        end_if(letter.equals(_DISMISSED))
        with k.when(letter > _STILLBORN), k.when(mailbox.compare_and_swap(letter, letter + 1)):
            k.invoke(_work(isa), Pointer(k, k.emit(f"inttoptr {letter} to ptr"), INT64))
            mailbox.atomic_publish(_IDLE)
            spins.value = k.index(0)
        k.pause()
        spins.value += 1
        with k.when(spins.value > _SPINS), k.when(mailbox.compare_and_swap(k.index(_IDLE), k.index(_ASLEEP))):
            with system.locked(desk + _BELL), k.forever() as leave_if:
                leave_if(~mailbox.atomic_load().equals(_ASLEEP))
                system.wait(desk + _BELL)
            # On a busy machine Linux keeps waking a worker beside its caller, where its spinning only harms.
            core = system.core()
            with k.when(core.equals((desk + _CALLERS_CORE).atomic_load()) & (core >= 0)):
                system.leave_core(core)
            spins.value = k.index(0)
    return k.code()


@cache
def _offer(isa: Isa) -> Code:
    """Returns 1 if the worker was free, and has the seat on offer now."""
    k = Function(isa)
    pool, desk, seat = (k.pointer_parameter() for _ in range(3))
    mailbox, system = desk + _MAILBOX, system_of(k)
    state = mailbox.atomic_load()
    with k.when(state < _STILLBORN), k.when(mailbox.compare_and_swap(state, address(seat))):
        with k.when(state.equals(_ASLEEP)):
            (desk + _CALLERS_CORE).atomic_publish(system.core())
            _wake(k, desk)
        with k.when(state.equals(_UNBORN)):
            system.prepare(desk + _BELL)
            with k.when(~system.start_thread(desk + _THREAD, (pool + _ROUTINE).load_pointer(), desk)):
                mailbox.atomic_publish(_STILLBORN)
        (seat + _DESK).store_pointer(desk)
        k.finish_with(1)
    return k.code()


def _wake(k: Function, desk: Pointer) -> None:
    with system_of(k).locked(desk + _BELL):
        pass  # by now it has seen its mail, or waits for the bell
    system_of(k).ring(desk + _BELL)


@cache
def dismiss(isa: Isa) -> Code:
    """`(pool, workers)`: ends those that were started. No call may be under way."""
    k = Function(isa)
    pool = k.pointer_parameter()
    with k.loop(k.integer_parameter()) as worker:
        desk = pool + (worker * DESK_WORDS + LINE)
        state = (desk + _MAILBOX).atomic_update("xchg", _DISMISSED)
        with k.when(state.equals(_IDLE) | state.equals(_ASLEEP)):
            _wake(k, desk)
            system_of(k).join(desk + _THREAD)
    return k.code()


def share_out(k: Function, row: Pointer, frame: Pointer, tasks: Value) -> None:
    """Once this is over, no worker refers to the frame."""
    pool, seats = ((frame + at).load_pointer(INT64) for at in (words.POOL, words.SEATS))
    seated = tasks.at_most(frame[words.THREADS])
    with k.loop(seated) as number:
        seat, (first, end) = seats + number * LINE, ((tasks * (number + at) + seated - 1) // seated for at in range(2))
        seat[_RANGE], seat[_NUMBER], seat[_SEATED] = first + (end << 32), number, seated
        (seat + _ROW).store_pointer(row)
        (seat + _FRAME).store_pointer(frame)
    offered, worker = k.var(1), k.var(0)
    with k.forever() as leave_if:
        leave_if((offered.value >= seated) | (worker.value >= frame[words.WORKERS]))
        desk = pool + (worker.value * DESK_WORDS + LINE)
        offered.value += k.invoke(_offer(k.isa), pool, desk, seats + offered.value * LINE)
        worker.value += 1
    k.invoke(_work(k.isa), seats)
    with k.loop(offered.value, start=1) as number:
        _withdraw(k, seats + number * LINE)


def _withdraw(k: Function, seat: Pointer) -> None:
    mailbox, offer, spins = (seat + _DESK).load_pointer(INT64) + _MAILBOX, address(seat), k.var(0)
    with k.when(mailbox.atomic_load().equals(offer)):
        mailbox.compare_and_swap(offer, k.index(_IDLE))
    with k.forever() as leave_if:
        leave_if(~mailbox.atomic_load().equals(offer + 1))
        k.pause()
        spins.value += 1
        with k.when(spins.value > _SPINS):
            system_of(k).nap()  # the worker may need this core


def worker_objects() -> dict[str, bytes]:
    return objects_of([serve(host_isa())], host_isa())


class _Pool:
    """Its memory and its code outlast the interpreter, since the workers do."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, 8 * (LINE + MAX_WORKERS * DESK_WORDS), access=mmap.ACCESS_COPY)
        self._library, self._words = Library(worker_objects()), (ctypes.c_int64 * 1).from_buffer(self._memory)
        self._words[_ROUTINE] = self._library.address(serve(host_isa()).name)
        self.address = ctypes.addressof(self._words)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._forget_workers)

    def _forget_workers(self) -> None:
        ctypes.memset(self.address + 8 * LINE, 0, len(self._memory) - 8 * LINE)


_POOLS: dict[None, _Pool] = {}


def pool_address() -> int:
    """Of threads that arrive together, each may make a pool, but all use the same."""
    return (_POOLS.get(None) or _POOLS.setdefault(None, _Pool())).address
