"""PyTorch's tensors as arrays, and back. On the CPU, neither way copies."""

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint

from fusile.errors import FusileError
from fusile.ir.dtypes import Array, DType

_SHARED = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
_FOREIGN = "bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"  # to PyTorch's bridge to NumPy

_OURS = {getattr(torch, name): np.dtype(name) for name in f"{_SHARED} {_FOREIGN}".split()}
_THEIRS = {ours: theirs for theirs, ours in _OURS.items()}
_STAND_INS = {getattr(torch, name): getattr(torch, f"uint{8 * np.dtype(name).itemsize}") for name in _FOREIGN.split()}


class Untranslatable(FusileError):
    """Not even a host step would help: the graph as a whole cannot be imported."""


def element_type(tensor: torch.Tensor) -> DType:
    if tensor.dtype not in _OURS or tensor.layout != torch.strided or tensor.is_nested:
        raise Untranslatable(f"Fusile has no {'nested ' * tensor.is_nested}tensors of {tensor.dtype}, {tensor.layout}")
    return _OURS[tensor.dtype]


def as_type(dtype: torch.dtype) -> DType:
    return _OURS[dtype]


def to_array(tensor: torch.Tensor) -> Array:
    stand_in = _STAND_INS.get(tensor.dtype)
    array: Array = (tensor.detach().view(stand_in) if stand_in else tensor).numpy(force=True)
    return array.view(_OURS[tensor.dtype]) if stand_in else array


def to_tensor(array: Array) -> torch.Tensor:
    """Weights are read-only, which DLPack can say and `from_numpy` warns of."""
    share = torch.from_numpy if array.flags.writeable else torch.from_dlpack
    if stand_in := _STAND_INS.get(dtype := _THEIRS[array.dtype]):
        return share(array.view(_OURS[stand_in])).view(dtype)
    return share(array)


def memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """The axes, slowest first, at the sizes for which the graph was traced."""
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    steps = [(optimization_hint(stride), optimization_hint(size) > 1) for stride, size in pairs]
    return tuple(sorted(range(tensor.ndim), key=steps.__getitem__, reverse=True))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill a block of memory, each with a place of its own."""
    step = 1
    for axis in reversed(memory_order(tensor)):
        size = optimization_hint(tensor.shape[axis])
        if size > 1 and optimization_hint(tensor.stride(axis)) != step:
            return not all(map(optimization_hint, tensor.shape))
        step *= size
    return True
