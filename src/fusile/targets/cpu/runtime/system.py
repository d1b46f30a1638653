"""What generated code asks of the operating system: threads, sleep, a clock and memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from fusile.ir.dtypes import INT32, INT64, UINT8
from fusile.targets.cpu.codegen.function import Function
from fusile.targets.cpu.codegen.pointer import Pointer
from fusile.targets.cpu.codegen.value import Operand, Value

BELL_WORDS = 16  # a mutex and a condition variable take at most 64 bytes each
_CONDITION = BELL_WORDS // 2
_CORE_WORDS = 16  # a cpu_set_t
_HUGE_FROM, _PAGE, _MADV_HUGEPAGE = 1 << 22, 4096, 14


class System:
    """POSIX. Its threads may have small stacks, which is why kernels have scratch memory."""

    _COARSE_CLOCK = 5  # macOS: CLOCK_MONOTONIC_RAW_APPROX

    def __init__(self, k: Function) -> None:
        self.k = k

    def _call(self, name: str, *operands: Value | Pointer, result: str = "i32") -> str:
        return self.k.call(name, operands, result)

    def _int(self, name: str, *operands: Value | Pointer) -> Value:
        return Value(self.k, self._call(name, *operands), INT32).convert(INT64)

    @property
    def _null(self) -> Pointer:
        return Pointer(self.k, "null")

    def _words(self, count: int) -> Pointer:
        with self.k.at_entry():
            return Pointer(self.k, self.k.emit(f"alloca [{count} x i64]"), INT64)

    def start_thread(self, handle: Pointer, routine: Pointer, argument: Pointer) -> Value:
        """Whether it has started."""
        return self._int("pthread_create", handle, self._null, routine, argument).equals(0)

    def join(self, handle: Pointer) -> None:
        self._call("pthread_join", handle.load_pointer(), self._null)

    def prepare(self, bell: Pointer) -> None:
        self._call("pthread_mutex_init", bell, self._null)
        self._call("pthread_cond_init", bell + _CONDITION, self._null)

    @contextmanager
    def locked(self, bell: Pointer) -> Iterator[None]:
        self._call("pthread_mutex_lock", bell)
        yield
        self._call("pthread_mutex_unlock", bell)

    def wait(self, bell: Pointer) -> None:
        self._call("pthread_cond_wait", bell + _CONDITION, bell)

    def ring(self, bell: Pointer) -> None:
        self._call("pthread_cond_signal", bell + _CONDITION)

    def nap(self) -> None:
        self._call("usleep", self.k.constant(50, INT32))

    def milliseconds(self) -> Value:
        self._call("clock_gettime", self.k.constant(self._COARSE_CLOCK, INT32), time := self._words(2))
        return time[0] * 1000 + (time[1] >> 20)

    def core(self) -> Value:
        """The one that this thread is on, or else -1."""
        return self.k.index(-1)

    def leave_core(self, core: Value) -> None:
        pass

    def allocate(self, size: Value) -> Pointer:
        return Pointer(self.k, self._call("malloc", size, result="ptr"), UINT8)

    def free(self, memory: Pointer) -> None:
        self._call("free", memory, result="void")

    def copy(self, target: Pointer, source: Pointer, size: Operand) -> None:
        self._call("memcpy", target, source, self.k.index(size), result="ptr")


class Linux(System):
    _COARSE_CLOCK = 6  # CLOCK_MONOTONIC_COARSE

    def core(self) -> Value:
        return self._int("sched_getcpu")

    def leave_core(self, core: Value) -> None:
        """If there is another."""
        k, allowed = self.k, self._words(_CORE_WORDS)
        arguments = k.constant(0, INT32), k.index(8 * _CORE_WORDS), allowed
        with k.when(self._int("sched_getaffinity", *arguments).equals(0) & (core < 64 * _CORE_WORDS)):
            word = allowed[core >> 6]
            for changed in (word & ~(k.index(1) << (core & 63)), word):
                allowed[core >> 6] = changed
                self._call("sched_setaffinity", *arguments)

    def allocate(self, size: Value) -> Pointer:
        memory = super().allocate(size)
        with self.k.when((size >= _HUGE_FROM) & ~memory.is_null()):
            self._call("madvise", aligned(memory, _PAGE), size - _PAGE, self.k.constant(_MADV_HUGEPAGE, INT32))
        return memory


class Windows(System):
    """Its locks and condition variables begin as zeros."""

    def start_thread(self, handle: Pointer, routine: Pointer, argument: Pointer) -> Value:
        operands = self._null, self.k.index(0), routine, argument, self.k.constant(0, INT32), self._null
        handle.store_pointer(thread := Pointer(self.k, self._call("CreateThread", *operands, result="ptr")))
        return ~thread.is_null()

    def join(self, handle: Pointer) -> None:
        self._call("WaitForSingleObject", handle.load_pointer(), self.k.constant(-1, INT32))
        self._call("CloseHandle", handle.load_pointer())

    def prepare(self, bell: Pointer) -> None:
        pass

    @contextmanager
    def locked(self, bell: Pointer) -> Iterator[None]:
        self._call("AcquireSRWLockExclusive", bell, result="void")
        yield
        self._call("ReleaseSRWLockExclusive", bell, result="void")

    def wait(self, bell: Pointer) -> None:
        self._call("SleepConditionVariableSRW", bell + _CONDITION, bell, *(self.k.constant(n, INT32) for n in (-1, 0)))

    def ring(self, bell: Pointer) -> None:
        self._call("WakeConditionVariable", bell + _CONDITION, result="void")

    def nap(self) -> None:
        self._call("SwitchToThread")

    def milliseconds(self) -> Value:
        return Value(self.k, self._call("GetTickCount64", result="i64"), INT64)


def system_of(k: Function) -> System:
    return (Linux if "linux" in k.isa.triple else Windows if "windows" in k.isa.triple else System)(k)


def address(pointer: Pointer) -> Value:
    return Value(pointer.function, pointer.function.emit(f"ptrtoint {pointer} to i64"), INT64)


def aligned(memory: Pointer, alignment: int) -> Pointer:
    return memory + (-address(memory) & (alignment - 1))
