"""Tensors in the host's memory."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike

from fusile.compat.migraphx._shape import element_type, native_shape, shape
from fusile.errors import FusileError
from fusile.ir.dtypes import Array, as_dtype, is_float
from fusile.ir.shape import Shape


class argument(np.ndarray[Any, Any]):
    """A view of a buffer. It is an array because nothing else written in Python 3.11 can be a buffer itself."""

    def __new__(cls, buffer: ArrayLike) -> argument:
        array = np.asarray(buffer)
        if not array.dtype.isnative or as_dtype(array.dtype).hasobject:
            raise FusileError(f"An argument wraps a buffer of numbers, not a {type(buffer).__name__} of {array.dtype}.")
        return (array if array.ndim else as_strided(array, (1,), (0,))).view(cls)

    def get_shape(self) -> shape:
        strides = [stride // self.itemsize for stride in self.strides]
        return shape._of(Shape(self.dtype, self.shape, strides))

    def data_ptr(self) -> int:
        return self.ctypes.data

    def tolist(self) -> Any:
        """Flat, in row-major order."""
        return np.asarray(self).ravel().tolist()

    @staticmethod
    def save(arg: argument, filename: str | os.PathLike[str]) -> None:
        """Writes a .npz file, whatever the name. The type goes beside the bytes, since NumPy forgets fp8's."""
        array = argument(arg)
        s = array.get_shape()
        try:
            with Path(filename).open("wb") as file:
                data = np.frombuffer(array.tobytes(), np.uint8)
                np.savez(file, type=s.type_string(), lens=s.lens(), scalar=s.scalar(), data=data)
        except OSError as error:
            raise FusileError(f"Cannot write {str(filename)!r}: {error.strerror}.") from None

    @staticmethod
    def load(filename: str | os.PathLike[str]) -> argument:
        try:
            with np.load(filename) as saved:
                array = saved["data"].view(element_type(str(saved["type"]))).reshape(saved["lens"])
                return argument(array.reshape(()) if saved["scalar"] and array.shape == (1,) else array)
        except OSError as error:
            raise FusileError(f"Cannot read {str(filename)!r}: {error.strerror}.") from None
        except (ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile):
            raise FusileError(f"{str(filename)!r} is not a file that Fusile's `argument.save` wrote.") from None

    def __eq__(self, other: object) -> Any:
        """One answer for two arguments. Beside anything else, this is an array like any other."""
        return np.array_equal(self, other) if isinstance(other, argument) else np.asarray(self) == other

    def __ne__(self, other: object) -> Any:
        return not self == other if isinstance(other, argument) else np.asarray(self) != other

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """What NumPy computes from an argument is a plain array."""
        return np.asarray(array)[()] if return_scalar else np.asarray(array)


def generate_argument(s: shape, seed: int = 0) -> argument:
    """Floats from -1 to 1, and zeros and ones for the other types, which are valid as masks and as indices."""
    array, random = _empty(s), np.random.default_rng(seed)
    array[...] = random.uniform(-1, 1, array.shape) if is_float(array.dtype) else random.integers(0, 2, array.shape)
    return argument(array)


def fill_argument(s: shape, value: float) -> argument:
    array = _empty(s)
    array[...] = np.asarray(value)
    return argument(array)


def create_argument(s: shape, values: Sequence[float]) -> argument:
    array = _empty(s)
    if np.size(values) != array.size:
        raise FusileError(f"The shape {s} has {array.size} elements, not {np.size(values)}.")
    array[...] = np.reshape(values, array.shape)
    return argument(array)


def _empty(s: shape) -> Array:
    try:
        return native_shape(s, static=True).empty()
    except (MemoryError, ValueError):
        raise FusileError(f"An argument of shape {s} does not fit in memory.") from None
