"""Tensors in the GPU's memory, and tensors that are known only by their address."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from fusile.compat.migraphx._argument import argument
from fusile.compat.migraphx._shape import native_shape, shape
from fusile.errors import FusileError
from fusile.ir.dims import all_static, static
from fusile.ir.dtypes import Array, DType
from fusile.ir.shape import Shape

if TYPE_CHECKING:
    from fusile.targets.gpu.runtime.device import Device, DeviceTensor


@cache
def device() -> Device:
    from fusile.targets.gpu.runtime.device import Device

    return Device()


def _storable(s: shape) -> Shape:
    from fusile.targets.gpu.codegen.value import TYPES

    if (native := native_shape(s, static=True)).dtype not in TYPES:
        raise FusileError(f"The gpu target keeps no tensor of {s.type_string()} on the device.")
    return native


class ExternalArgument:
    """An argument whose memory NumPy does not hold."""

    def __init__(self, native: Shape, address: int) -> None:
        self._shape, self._address = native, address

    def get_shape(self) -> shape:
        return shape._of(self._shape)

    def data_ptr(self) -> int:
        return self._address

    def tolist(self) -> Any:
        return np.asarray(self).ravel().tolist()

    def _on_device(self) -> DeviceTensor:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<{self.get_shape()} at {self._address:#x}>"


class GpuArgument(ExternalArgument):
    def __init__(self, held: DeviceTensor) -> None:
        super().__init__(Shape(held.dtype, held.shape, held.tensor.stride()), held.tensor.data_ptr())
        self._held = held

    def _on_device(self) -> DeviceTensor:
        return self._held

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.atleast_1d(self._held.__array__(dtype))


class PointerArgument(ExternalArgument):
    """An address does not say which memory it is in. Its use does: a program without `offload_copy` takes the GPU's."""

    def _on_device(self) -> DeviceTensor:
        memory = device().borrow(self._address, static(self._shape.bytes))
        return device().view(memory, 0, _storable(self.get_shape()))

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        memory = (ctypes.c_byte * static(self._shape.bytes)).from_address(self._address)
        return np.array(self._shape.view(np.frombuffer(memoryview(memory), np.uint8)), dtype, copy=copy, ndmin=1)


def argument_from_pointer(shape: shape, address: int) -> PointerArgument:
    """The caller keeps the memory alive."""
    native = native_shape(shape, static=True)
    if not isinstance(address, int) or address < 0 or (native.elements and not address) or address % shape.type_size():
        raise FusileError(f"{address!r} cannot be the address of a tensor of {shape}.")
    return PointerArgument(native, address)


def allocate_gpu(s: shape, host: bool = False) -> GpuArgument:
    """`host` changes nothing, here and in `to_gpu`."""
    native = _storable(s)
    try:
        return GpuArgument(device().view(device().allocate(static(native.bytes)), 0, native))
    except MemoryError as error:
        raise FusileError(f"{error}.") from None


def to_gpu(arg: ArrayLike, host: bool = False) -> GpuArgument:
    array = argument(arg)
    dims = all_static(_storable(array.get_shape()).dims)
    return GpuArgument(device().upload(np.asarray(array).reshape(dims)))


def from_gpu(arg: ExternalArgument | ArrayLike) -> argument:
    return argument(arg._on_device() if isinstance(arg, ExternalArgument) else arg)


def gpu_sync() -> None:
    device().synchronize_all()


def as_tensor(value: Any) -> Any:
    """What an engine without `offload_copy` takes. An array stays one."""
    held = value._on_device() if isinstance(value, ExternalArgument) else device().adopt(value)
    return held.tensor if hasattr(held, "tensor") else np.asarray(held)


def delivered(tensor: Any, buffer: ExternalArgument | None) -> ExternalArgument:
    """An engine's result, in the caller's buffer if there is one."""
    result = GpuArgument(device().adopt(tensor))
    if buffer is None:
        return result
    own = result.get_shape()
    if not isinstance(buffer, ExternalArgument) or buffer.get_shape() != own:
        raise FusileError(f"The buffer for an output of {own} must be such an argument on the GPU, not {buffer!r}.")
    buffer._on_device().assign(result._on_device())
    return buffer
