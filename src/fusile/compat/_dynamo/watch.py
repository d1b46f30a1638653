"""Telling whether tensors have changed, without reading all of them.

PyTorch counts a tensor's changes, but not those made through `.data`, nor any under inference mode. So its memory is
also sealed: marked copy-on-write, with no second owner. Whatever asks PyTorch for write access takes the mark away, and
copies nothing. Samples of the contents stand in where memory cannot be sealed, or is written from outside PyTorch.
"""

import ctypes
import operator
import threading
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from typing import Any
from weakref import WeakKeyDictionary

import torch
import xxhash

_SAMPLED_BYTES = 64  # at each end of a tensor

_address, _version, _is_sealed = torch.Tensor.const_data_ptr, operator.attrgetter("_version"), torch._C._is_cow_tensor


class _Seals:
    """Each has a number, by which one watch learns that another has replaced a broken seal."""

    def __init__(self) -> None:
        self.latest = 0
        self._numbers: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def renewed(self, tensor: torch.Tensor) -> int | None:
        with self._lock:
            if tensor.is_cpu and not _is_sealed(tensor):
                with suppress(RuntimeError):  # the memory is a file's, NumPy's, or shared between processes
                    torch._lazy_clone(tensor.detach())
                    self._numbers[tensor.untyped_storage()] = self.latest = self.latest + 1
            return self._numbers.get(tensor.untyped_storage())


_SEALS = _Seals()


def _memory(tensor: torch.Tensor) -> memoryview:
    """From the first element to the last, and nothing of a GPU's. Going through NumPy would break the seal."""
    if not tensor.is_cpu or not tensor.numel():
        return memoryview(b"")
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return memoryview((ctypes.c_char * (span * tensor.itemsize)).from_address(_address(tensor)))


def _samples(tensor: torch.Tensor) -> list[memoryview]:
    memory = _memory(tensor)
    return [memory] if len(memory) <= 8 * _SAMPLED_BYTES else [memory[:_SAMPLED_BYTES], memory[-_SAMPLED_BYTES:]]


def _signs(tensor: torch.Tensor) -> tuple[Any, ...]:
    """While they stay the same, so do the contents."""
    version = None if tensor.is_inference() else _version(tensor)
    return _SEALS.renewed(tensor), _address(tensor), version, b"".join(_samples(tensor))


def _identity(tensor: torch.Tensor) -> tuple[int, Any]:
    """The address counts too, since an engine may read a weight where it lies."""
    return _address(tensor), xxhash.xxh3_128_digest(_memory(tensor)) if tensor.is_cpu else _signs(tensor)


class Watch:
    """It is given the same tensors each time, and does not keep them alive."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._identities = list(map(_identity, tensors))
        self._look_closely(tensors)

    def changed(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        """The places of those that are no longer what they were at first. If there are any, the watch is spent."""
        # The addresses come first: only while they stay are the samples valid memory.
        if self._glance(tensors) == self._glanced and b"".join(self._samples) == self._sampled:
            return []
        before = self._signs
        self._look_closely(tensors)
        touched = (at for at, signs in enumerate(self._signs) if signs != before[at])
        return [at for at in touched if _identity(tensors[at]) != self._identities[at]]

    def _glance(self, tensors: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        """Every call pays for this, so Python runs no line for each tensor. A seal makes the count needless."""
        versions = list(map(_version, compress(tensors, self._counted)))
        return _SEALS.latest, list(map(_is_sealed, tensors)), list(map(_address, tensors)), versions

    def _look_closely(self, tensors: Sequence[torch.Tensor]) -> None:
        self._signs = list(map(_signs, tensors))
        self._counted = [not (_is_sealed(tensor) or tensor.is_inference()) for tensor in tensors]
        self._samples = [sample for tensor in tensors for sample in _samples(tensor)]
        self._glanced, self._sampled = self._glance(tensors), b"".join(self._samples)
