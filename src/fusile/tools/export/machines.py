"""The systems and processors that a library can be exported for."""

import re
from dataclasses import replace
from typing import NamedTuple

from fusile.errors import FusileError
from fusile.targets.cpu.codegen.isa import Isa, host_isa, isa_with
from fusile.tools.export.zig import ZigFailure, features_of

# The code may use these features and no others, so the library can check for all that it needs. Each has a test in C.
_X86 = {
    "sse3": "CPUID(1, 0, ECX, 0)",
    "ssse3": "CPUID(1, 0, ECX, 9)",
    "sse4.1": "CPUID(1, 0, ECX, 19)",
    "sse4.2": "CPUID(1, 0, ECX, 20)",
    "popcnt": "CPUID(1, 0, ECX, 23)",
    "avx": "CPUID(1, 0, ECX, 28) && system_saves(0x6)",
    "fma": "CPUID(1, 0, ECX, 12)",
    "f16c": "CPUID(1, 0, ECX, 29)",
    "avx2": "CPUID(7, 0, EBX, 5)",
    "bmi": "CPUID(7, 0, EBX, 3)",
    "bmi2": "CPUID(7, 0, EBX, 8)",
    "lzcnt": "CPUID(0x80000001, 0, ECX, 5)",
    "avxvnni": "CPUID(7, 1, EAX, 4)",
    "avx512f": "CPUID(7, 0, EBX, 16) && system_saves(0xe6)",
    "avx512dq": "CPUID(7, 0, EBX, 17)",
    "avx512cd": "CPUID(7, 0, EBX, 28)",
    "avx512bw": "CPUID(7, 0, EBX, 30)",
    "avx512vl": "CPUID(7, 0, EBX, 31)",
    "avx512vbmi": "CPUID(7, 0, ECX, 1)",
    "avx512vbmi2": "CPUID(7, 0, ECX, 6)",
    "gfni": "CPUID(7, 0, ECX, 8)",
    "avx512vnni": "CPUID(7, 0, ECX, 11)",
    "avx512bf16": "CPUID(7, 1, EAX, 5)",
    "amx-tile": "CPUID(7, 0, EDX, 24) && system_saves(0x60000) && may_use_tiles()",
    "amx-bf16": "CPUID(7, 0, EDX, 22)",
    "amx-int8": "CPUID(7, 0, EDX, 25)",
}
_LINUX_ARM = {
    "lse": "getauxval(AT_HWCAP) >> 8 & 1",
    "fullfp16": "getauxval(AT_HWCAP) >> 10 & 1",
    "dotprod": "getauxval(AT_HWCAP) >> 20 & 1",
    "i8mm": "getauxval(AT_HWCAP2) >> 13 & 1",
    "bf16": "getauxval(AT_HWCAP2) >> 14 & 1",
}
_APPLE_ARM = {
    feature: f'has_option("hw.optional.arm.FEAT_{name}")'
    for feature, name in zip(_LINUX_ARM, ("LSE", "FP16", "DotProd", "I8MM", "BF16"), strict=True)
}


class System(NamedTuple):
    triple: str  # LLVM's
    target: str  # zig's, with the oldest release that is served
    library: str  # the pattern of its file's name
    baseline: str  # the processor whose features all have
    usual: str  # the default when the host is of another family
    tests: dict[str, str]


_SYSTEMS = {
    "x86_64-linux": System(
        "x86_64-unknown-linux-gnu", "x86_64-linux-gnu.2.17", "lib{}.so", "x86-64", "x86-64-v3", _X86
    ),
    "aarch64-linux": System(
        "aarch64-unknown-linux-gnu", "aarch64-linux-gnu.2.17", "lib{}.so", "generic", "generic", _LINUX_ARM
    ),
    "aarch64-macos": System(
        "arm64-apple-macosx13.0", "aarch64-macos.13.0", "lib{}.dylib", "generic", "apple-m1", _APPLE_ARM
    ),
    "x86_64-windows": System("x86_64-pc-windows-gnu", "x86_64-windows-gnu", "{}.dll", "x86-64", "x86-64-v3", _X86),
}
_SPELLINGS = {"arm64": "aarch64", "amd64": "x86_64", "darwin": "macos", "macosx": "macos", "mingw": "windows"}
_IDLE_WORDS = {"unknown", "pc", "apple", "w", "gnu", "msvc", "none", "conda"}


def find_system(triple: str | None) -> System:
    first, *rest = str(triple or host_isa().triple).lower().split("-")
    words = [first, *(word.rstrip("0123456789.") for word in rest)]
    name = "-".join(_SPELLINGS.get(word, word) for word in words if word not in _IDLE_WORDS)
    if name not in _SYSTEMS:
        raise FusileError(f"Cannot export for {triple or host_isa().triple!r}; choose from {list(_SYSTEMS)}.")
    return _SYSTEMS[name]


def find_isa(system: System, cpu: str | None) -> Isa:
    host = host_isa()
    if cpu in (None, "native") and host.is_x86 == system.triple.startswith("x86"):
        isa = isa_with(system.triple, system.baseline, filter(host.has, system.tests))
        return replace(isa, tuned_for=host.cpu, first_cache=host.first_cache, second_cache=host.second_cache)
    cpu = system.usual if cpu is None else cpu
    if not isinstance(cpu, str) or cpu == "native" or not re.fullmatch(r"[\w.-]+", cpu, re.ASCII):
        raise FusileError(f"{cpu!r} is not the name of a processor for {system.triple}, as {system.usual!r} is.")
    try:
        known = features_of(_as_zig_spells(cpu), system.target)
    except ZigFailure as failure:
        names = re.findall(r"architecture '\w+':(.*) error: unknown CPU", str(failure))
        if not names:
            raise
        choices = ", ".join(names[0].replace("_", "-").split())
        raise FusileError(f"There is no processor {cpu!r} for {system.triple}; choose from {choices}.") from None
    isa = isa_with(system.triple, system.baseline, (name for name in system.tests if _as_zig_spells(name) in known))
    return replace(isa, tuned_for=cpu.replace("_", "-"))


def _as_zig_spells(name: str) -> str:
    return re.sub(r"[.-]", "_", name)
