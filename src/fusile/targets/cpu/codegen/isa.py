"""What kernels need to know of a processor."""

import ctypes
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from fusile.ir.dtypes import DType, working_type

_ARCH_PRCTL, _REQUEST_STATE, _TILE_DATA = 158, 0x1023, 18
_HWCAP, _HWCAP2 = 16, 26
_ARM_FEATURES = {"dotprod": (_HWCAP, 20), "i8mm": (_HWCAP2, 13), "bf16": (_HWCAP2, 14)}  # and the bits that tell them


@dataclass(frozen=True)
class Isa:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    first_cache: int = 32 << 10  # bytes of data, for one core
    second_cache: int = 512 << 10
    tuned_for: str = ""  # a processor, if `cpu` is only a baseline

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def has_own_adders(self) -> bool:
        """Whether it keeps up two vector additions beside two multiply-adds. Zen 3 has the units, but not the pace."""
        return (self.tuned_for or self.cpu) == "znver5"

    def has(self, feature: str) -> bool:
        """By LLVM's name for it."""
        return f"+{feature}" in self.features.split(",")

    def lanes(self, dtype: DType) -> int:
        """Narrow types count as 32 bits, since kernels mix them with float32."""
        return self.vector_bytes // max(working_type(dtype).itemsize, 4)


@cache
def host_isa() -> Isa:
    features = llvm.get_host_cpu_features()
    triple = llvm.get_process_triple()
    if triple.startswith("aarch64") and sys.platform == "linux":
        features.update(_arm_features())
    if features.get("amx-tile") and sys.platform == "linux" and not _may_use_amx():
        features.update({name: False for name in features if name.startswith("amx")})
    isa = isa_with(triple, llvm.get_host_cpu_name(), (name for name, present in features.items() if present))
    first, second = _cache_sizes() or (isa.first_cache, isa.second_cache)
    return replace(isa, features=features.flatten(), first_cache=first, second_cache=second)


def isa_with(triple: str, cpu: str, features: Iterable[str]) -> Isa:
    names = list(features)
    vector_bytes = 64 if "avx512f" in names else 32 if "avx" in names else 16
    registers = 16 if triple.startswith("x86") and vector_bytes < 64 else 32
    return Isa(triple, cpu, ",".join(f"+{name}" for name in names), vector_bytes, registers)


def _may_use_amx() -> bool:
    """Linux wants a process to ask, since the registers enlarge a signal's frame. Threads and forks inherit it."""
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_STATE, _TILE_DATA))) == 0)


def _arm_features() -> dict[str, bool]:
    """LLVM does not list these for the host, so Linux is asked."""
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
    return {name: bool(getauxval(entry) >> bit & 1) for name, (entry, bit) in _ARM_FEATURES.items()}


def _cache_sizes() -> list[int]:
    """Of the first two levels, where the system tells them."""
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with suppress(OSError, ValueError):
            level, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction":
                sizes[int(level)] = int(size.removesuffix("K")) << 10
    return [sizes[1], sizes[2]] if sizes.get(1) and sizes.get(2) else []
