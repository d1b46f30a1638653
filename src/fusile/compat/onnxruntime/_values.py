"""Values that are handed to a session and back as they are, in the host's memory."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fusile.compat.onnxruntime._description import type_name
from fusile.compat.onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from fusile.ir.dtypes import Array, DType, as_dtype
from fusile.ir.shape import SequenceShape, Shape

ElementType = DTypeLike | int  # NumPy's, or ONNX's number


def check_host(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise InvalidArgument(
            f"An OrtValue cannot be on the device {device_type!r}. Use 'cpu', or `fusile.compile` for device tensors."
        )


def _dtype(element_type: ElementType) -> DType:
    if isinstance(element_type, int):
        from fusile.frontends.onnx import reader

        return reader.element_type(element_type)
    return as_dtype(element_type)


def borrowed(address: int, element_type: ElementType, shape: Sequence[int]) -> Array:
    """An array over memory that the caller keeps alive."""
    dtype, dims = _dtype(element_type), tuple(shape)
    size = math.prod(dims) * dtype.itemsize
    if dtype.hasobject or min(dims, default=0) < 0 or (size and (address <= 0 or address % dtype.alignment)):
        raise InvalidArgument(f"{address!r} cannot be the address of {list(dims)} elements of {dtype}.")
    return np.ndarray(dims, dtype, memoryview((ctypes.c_byte * size).from_address(address)) if size else None)


class OrtValue:
    def __init__(self, value: Array | list[Array] | None) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(cls, array: Array, /, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        """It shares the memory of a contiguous array."""
        check_host(device_type)
        return cls(np.asarray(array, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        if (dtype := _dtype(onnx_element_type)).itemsize != data.itemsize:
            raise InvalidArgument(f"An array of {data.dtype} cannot hold the bits of {dtype}.")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: ElementType, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, _dtype(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> Array:
        if not isinstance(self._value, np.ndarray):
            raise InvalidArgument("This OrtValue is a sequence or an empty optional, not a tensor.")
        return self._value

    def update_inplace(self, data: Array | OrtValue) -> None:
        own, new = self.numpy(), np.asarray(data)
        if (new.size, new.dtype) != (own.size, own.dtype):
            raise InvalidArgument(f"An OrtValue of {Shape.of(own)} cannot take the values of {Shape.of(new)}.")
        own[...] = new.reshape(own.shape)

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        if isinstance(self._value, list) and self._value:
            return type_name(SequenceShape(Shape(self._value[0].dtype)))
        return type_name(Shape(self.numpy().dtype))

    def element_type(self) -> int:
        import onnx

        return onnx.helper.np_dtype_to_tensor_dtype(self.numpy().dtype)

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.numpy().__dlpack_device__()
