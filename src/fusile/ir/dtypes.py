"""Element types. They are NumPy's, with those of ml_dtypes for the narrow ones; a string is a Python object."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from fusile.errors import FusileError

Array = NDArray[Any]
DType = np.dtype[Any]

BOOL = np.dtype(np.bool_)
INT8 = np.dtype(np.int8)
UINT8 = np.dtype(np.uint8)
INT16 = np.dtype(np.int16)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
STRING = np.dtype(np.object_)

_PREFIXES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c", "object": "str"}


def as_dtype(dtype: DTypeLike) -> DType:
    try:
        found = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise FusileError(f"{dtype!r} is not an element type; try 'float32' or 'int64'.") from None
    if found.kind in "USO":
        return STRING
    if not (found == BOOL or found.kind == "c" or is_float(found) or is_integer(found)):
        raise FusileError(f"Tensors of type {found} are not supported.")
    return found if found.isnative else found.newbyteorder()


def _family(dtype: DType) -> str:
    return dtype.type.__name__  # `dtype.name` is computed on each access


@cache
def is_float(dtype: DType) -> bool:
    return _family(dtype).startswith(("float", "bfloat"))


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu" or _family(dtype).startswith(("int", "uint"))


def is_signed(dtype: DType) -> bool:
    return is_float(dtype) or dtype.kind == "i" or _family(dtype).startswith("int")


def finite_range(dtype: DType) -> tuple[float, float]:
    """The lowest and the highest finite value. For an integer type both are exact ints."""
    if dtype == BOOL:
        return False, True
    if is_integer(dtype):
        return int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max)
    return float(ml_dtypes.finfo(dtype).min), float(ml_dtypes.finfo(dtype).max)


@cache
def working_type(dtype: DType) -> DType:
    """The type in which sums and functions of `dtype` are computed before they are rounded to it."""
    return FLOAT32 if is_float(dtype) and dtype.itemsize < 4 else dtype


def short_name(dtype: DType) -> str:
    """The name in the text form, such as `f32`."""
    name = dtype.name
    return next((short + name[len(long) :] for long, short in _PREFIXES.items() if name.startswith(long)), name)


def from_short_name(name: str) -> DType:
    if name == "bool":
        return BOOL
    found = (long + name[len(short) :] for long, short in _PREFIXES.items() if name.startswith(short))
    return as_dtype(next(found, name))
