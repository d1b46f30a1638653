"""From LLVM IR to code that can be called."""

import ctypes
import itertools
import os
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from threading import Condition, RLock, Thread
from typing import Any

import llvmlite.binding as llvm

from fusile.progress import report
from fusile.targets.cpu.codegen.function import Code
from fusile.targets.cpu.codegen.isa import Isa, host_isa

_MOST_THREADS = 8  # that compile at once; each holds tens of megabytes

_LOCK = RLock()  # for the linker, and for the target machines below
_RETURNED = Condition(_LOCK)
_IDLE: defaultdict[Isa, list[Any]] = defaultdict(list)
_AT_WORK: list[Any] = []
_LIBRARY_NUMBERS = itertools.count()
_ADOPTED: dict[str, bytes] = {}

LLVM_VERSION: tuple[int, ...] = llvm.llvm_version_info


def _wait_for_llvm() -> None:
    _LOCK.acquire()
    _RETURNED.wait_for(lambda: not _AT_WORK)


if sys.platform != "win32":  # a fork waits for LLVM, whose state would otherwise be copied halfway through a change
    os.register_at_fork(before=_wait_for_llvm, after_in_parent=_LOCK.release, after_in_child=_LOCK.release)


def _new_machine(isa: Isa) -> Any:
    if isa.triple == host_isa().triple:  # the other back ends would cost 10 MB
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(isa.triple)
    return target.create_target_machine(isa.cpu, isa.features, opt=2, reloc="pic", codemodel="small")


@cache
def _jit() -> Any:
    return llvm.create_lljit_compiler(_new_machine(host_isa()), use_jit_link=sys.platform != "win32")


@contextmanager
def _own_machine(isa: Isa) -> Iterator[Any]:
    """One that no other thread is using. All work on a module, its disposal too, happens in here."""
    with _LOCK:
        _AT_WORK.append(machine := _IDLE[isa].pop() if _IDLE[isa] else _new_machine(isa))
    try:
        yield machine
    finally:
        with _LOCK:
            _AT_WORK.remove(machine)
            _IDLE[isa].append(machine)
            _RETURNED.notify_all()


def _unlocked(name: str) -> Any:
    """llvmlite puts one lock around all of its calls. LLVM needs none between threads that share no context."""
    return getattr(llvm.ffi.lib, name)._cfn


@contextmanager
def _optimized(code: Code, isa: Isa) -> Iterator[tuple[Any, Any]]:
    """A machine and a module. Kernels are vectorized and unrolled as written, so LLVM only has to tidy up."""
    with _own_machine(isa) as machine, llvm.create_context() as context, llvm.parse_assembly(code.text, context) as ir:
        ir.triple, ir.data_layout = isa.triple, str(machine.target_data)
        ir.verify()
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = tuning.loop_interleaving = False
        with tuning, llvm.create_pass_builder(machine, tuning) as builder, builder.getModulePassManager() as passes:
            _unlocked("LLVMPY_RunNewModulePassManager")(passes, ir, builder)
        yield machine, ir


@lru_cache(maxsize=2048)
def object_code(code: Code, isa: Isa) -> bytes:
    """Several threads may be in here at once."""
    calls = llvm.ffi.lib
    with _optimized(code, isa) as (machine, ir), llvm.ffi.OutputString() as error:
        if not (image := _unlocked("LLVMPY_TargetMachineEmitToMemory")(machine, ir, 1, error)):
            raise RuntimeError(str(error))
        copy = ctypes.string_at(calls.LLVMPY_GetBufferStart(image), calls.LLVMPY_GetBufferSize(image))
        calls.LLVMPY_DisposeMemoryBuffer(image)
    return copy


def compile_all(codes: Sequence[Code], isa: Isa, threads: int) -> dict[str, bytes]:
    """By name, their machine code. The longest go first, so that the threads end together.

    No executor serves here: it would refuse once the main thread has ended, while a server's others live on.
    """
    waiting, objects = deque(sorted(codes, key=lambda code: len(code.text))), dict[str, bytes]()

    def work() -> None:
        with suppress(IndexError, RuntimeError):  # none is left; or one has failed, and will again below
            while True:
                report(f"generating code: {len(objects)} of {len(codes)} functions")
                code = waiting.pop()
                objects[code.name] = object_code(code, isa)

    helpers = [Thread(target=work) for _ in range(min(threads, _MOST_THREADS, len(codes)) - 1)]
    try:
        with suppress(RuntimeError):  # the system may allow no more threads
            for helper in helpers:
                helper.start()
        work()
    finally:
        waiting.clear()
        for helper in filter(Thread.is_alive, helpers):
            helper.join()
    return {code.name: objects.get(code.name) or object_code(code, isa) for code in codes}


def assembly(code: Code, isa: Isa) -> str:
    with _optimized(code, isa) as (machine, ir):
        return str(machine.emit_assembly(ir))


def with_callees(codes: Iterable[Code]) -> list[Code]:
    return list(dict.fromkeys(each for code in codes for each in (*with_callees(code.callees), code)))


def objects_of(codes: Iterable[Code], isa: Isa) -> dict[str, bytes]:
    """By name, the machine code of these functions and of those that they call."""
    adopted = _ADOPTED if isa == host_isa() else {}
    return {code.name: adopted.get(code.name) or object_code(code, isa) for code in with_callees(codes)}


def adopt(objects: Mapping[str, bytes]) -> None:
    """Spares this process from compiling what another has, for this host. A name is a hash of the function's text."""
    _ADOPTED.update(objects)


def _unload(tracker: Any) -> None:
    with _LOCK:
        tracker.close()


class Library:
    """Linked functions. Their code is unloaded when this is dropped."""

    def __init__(self, objects: Mapping[str, bytes]) -> None:
        self.objects = objects
        builder = llvm.JITLibraryBuilder().add_current_process()
        for name, image in objects.items():
            builder.add_object_img(image).export_symbol(name)
        with _LOCK:
            self._tracker = builder.link(_jit(), f"fusile{next(_LIBRARY_NUMBERS)}")
        weakref.finalize(self, _unload, self._tracker).atexit = False

    def address(self, name: str) -> int:
        return int(self._tracker[name])

    def function(self, name: str, parameters: int) -> Any:
        """A Python callable that takes integers and addresses, and releases the GIL. Keep this library alive."""
        return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * parameters)(self.address(name))
