"""From a kernel's text to something that can be launched: through Triton's compiler, or its interpreter."""

import dataclasses
import hashlib
import linecache
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra import libdevice

from fusile.ir.dtypes import DType, short_name
from fusile.targets.gpu.codegen.arch import Arch
from fusile.targets.gpu.codegen.kernel import Code
from fusile.targets.gpu.codegen.value import stored_type

VERSION: str = triton.__version__
_REMEMBERED = 2048
_INTERPRETING = threading.Lock()  # the interpreter patches Triton's modules while it runs
_PARSING = threading.Lock()


class _Source(ASTSource):  # type: ignore[misc]
    """Triton calls `ast.parse` in these two steps, which fails in early Python 3.11 and 3.12 if threads overlap."""

    def hash(self) -> Any:
        with _PARSING:
            return super().hash()

    def make_ir(self, *arguments: Any) -> Any:
        with _PARSING:
            return super().make_ir(*arguments)


def is_interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret)


def _function(code: Code, library: object) -> Any:
    """Triton reads a function's source back, so `linecache` must hold it."""
    text = f"@triton.jit\n{code.text}"
    filename = f"<fusile kernel {hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    namespace = {"__name__": __name__, "triton": triton, "tl": tl, "libdevice": library}
    exec(compile(text, filename, "exec"), namespace)
    return namespace[code.name]


def _type_name(dtype: DType) -> str:
    name = short_name(stored_type(dtype))
    return f"fp{name[1:]}" if name.startswith("f") else name


@lru_cache(maxsize=_REMEMBERED)
def compiled(code: Code, arch: Arch) -> Any:
    """Needs no GPU. Triton keeps the result on disk."""
    signature = {pointer.name: f"*{_type_name(pointer.dtype)}" for pointer in code.arguments}
    aligned = {(index,): [["tt.divisibility", 16]] for index, pointer in enumerate(code.arguments) if pointer.aligned}
    # Left to itself, the compiler contracts a product into some of its readers only, and they then disagree about it.
    options = {"num_warps": code.warps, "num_stages": code.stages, "enable_fp_fusion": False}
    if arch.backend == "cuda":
        options |= {"launch_pdl": arch.overlaps_launches, "enable_reflect_ftz": False}
    source = _Source(_function(code, libdevice), signature, attrs=aligned)
    return triton.compile(source, GPUTarget(arch.backend, arch.generation, arch.warp_size), options)


def fits(code: Code, arch: Arch) -> bool:
    return arch.interpreted or compiled(code, arch).metadata.shared <= arch.shared_bytes


def launch(code: Code, arch: Arch, programs: int, arguments: Sequence[Any]) -> Callable[[], None]:
    """A function that puts the kernel on the current stream."""
    if arch.interpreted:
        return partial(_interpret, _interpreted(code)[programs,], arguments)
    return partial(compiled(code, arch)[programs, 1, 1], *arguments)


class _NumPyLibrary:
    """The interpreter has no libdevice. Its blocks are NumPy arrays, so NumPy's functions stand in."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def apply(*operands: Any) -> Any:
            operands = tl.broadcast(*operands) if len(operands) > 1 else operands
            data = getattr(np, {"nearbyint": "rint"}.get(name, name))(*(x.handle.data for x in operands))
            return tl.tensor(dataclasses.replace(operands[0].handle, data=data), operands[0].type)

        return apply


@lru_cache(maxsize=_REMEMBERED)
def _interpreted(code: Code) -> Any:
    return _function(code, _NumPyLibrary())


def _interpret(kernel: Callable[..., None], arguments: Sequence[Any]) -> None:
    with _INTERPRETING, np.errstate(all="ignore"):
        kernel(*arguments)
