"""Machines that this one can stand in for, and memory that shows a stray access."""

import ctypes
import mmap
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np

from fusile.targets import cpu
from fusile.targets.cpu.codegen.isa import host_isa

_SINCE_AVX512 = ("avx512", "avxvnni", "amx", "avx10", "evex")
PROCESSORS = {  # and how the names of the features that they lack begin
    "skylake-avx512": ("avx512vnni", "avxvnni", "avx512bf16", "avx512vbmi", "avx512fp16", "amx", "avx10"),
    "haswell": _SINCE_AVX512,
    "ivybridge": (*_SINCE_AVX512, "avx2", "fma", "vaes", "avxifma", "avxne"),
}
_LARGEST_FENCED = 1 << 24  # bytes
_plain_empty = np.empty


def older_isa(processor):
    """That of the host if the host could not run such code."""
    isa = host_isa()
    if processor not in PROCESSORS or not isa.has("avx512f" if "avx512" in processor else "avx2"):
        return isa
    features = (
        "-" + each[1:] if each[1:].startswith(PROCESSORS[processor]) else each for each in isa.features.split(",")
    )
    isa = replace(isa, cpu=processor, features=",".join(features))
    return isa if isa.has("avx512f") else replace(isa, vector_bytes=32, registers=16)


@contextmanager
def pretending(processor, small_caches, cores):
    """Code for fewer features, and plans for any caches or cores, still run here."""
    isa = older_isa(processor)
    if small_caches:
        isa = replace(isa, first_cache=4 << 10, second_cache=16 << 10)
    with mock.patch.object(cpu, "host_isa", lambda: isa), mock.patch.object(cpu.loky, "cpu_count", lambda: cores):
        yield


def _fenced_empty(shape, dtype=float, order="C"):
    """An array of set bits, whose last byte is followed by a page that cannot be touched."""
    like = _plain_empty(shape, dtype, order)
    if like.dtype.hasobject or order != "C" or not 0 < like.nbytes < _LARGEST_FENCED:
        return like
    size = -(-like.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    block = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(block.ctypes.data + size), ctypes.c_size_t(mmap.PAGESIZE), 0)
    block[:size] = 255
    return block[size - like.nbytes : size].view(like.dtype).reshape(like.shape)


def fenced(x):
    copy = _fenced_empty(x.shape, x.dtype)
    copy[...] = x
    return copy


def run_fenced(engine, feeds):
    """The results, and what has become of the feeds. An access past the end of either kills the process."""
    copies = {name: fenced(x) for name, x in feeds.items()}
    with mock.patch.object(np, "empty", _fenced_empty):
        return engine.run(copies), copies
