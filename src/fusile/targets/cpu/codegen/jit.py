"""From LLVM IR to code that can be called."""

import ctypes
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from typing import Any

import llvmlite.binding as llvm

from fusile.targets.cpu.codegen.function import Code
from fusile.targets.cpu.codegen.isa import Isa, host_isa

_LOCK = threading.RLock()  # all of llvmlite shares one LLVM context
_LIBRARY_NUMBERS = itertools.count()
_ADOPTED: dict[str, bytes] = {}

LLVM_VERSION: tuple[int, ...] = llvm.llvm_version_info

if sys.platform != "win32":  # a fork waits for LLVM, whose state would otherwise be copied halfway through a change
    os.register_at_fork(before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release)


@cache
def _machine(isa: Isa) -> Any:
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
    return llvm.create_lljit_compiler(_machine(host_isa()), use_jit_link=sys.platform != "win32")


def _optimized(code: Code, isa: Isa) -> Any:
    """Kernels are vectorized and unrolled as written, so LLVM only has to tidy up."""
    machine = _machine(isa)
    module = llvm.parse_assembly(code.text)
    module.triple, module.data_layout = isa.triple, str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = tuning.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    return module


@lru_cache(maxsize=2048)
def object_code(code: Code, isa: Isa) -> bytes:
    with _LOCK:
        return bytes(_machine(isa).emit_object(_optimized(code, isa)))


def assembly(code: Code, isa: Isa) -> str:
    with _LOCK:
        return str(_machine(isa).emit_assembly(_optimized(code, isa)))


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
