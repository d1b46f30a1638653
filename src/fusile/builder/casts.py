"""Changes of element type, to and from text and the narrowest floats too."""

import ml_dtypes
import numpy as np

from fusile.builder.value import Value, apply, where
from fusile.errors import FusileError
from fusile.ir.dtypes import FLOAT32, FLOAT64, INT64, STRING, UINT8, DType, finite_range, is_float, is_integer
from fusile.ops.conversions import BitCast, FormatNumber, ParseNumber, bit_width
from fusile.ops.pointwise import IsNaN, ShiftRight

POWER_OF_TWO = np.dtype(ml_dtypes.float8_e8m0fnu)  # an exponent alone


_FRACTION_BITS = 52  # of a float64
_CARRIES = {"up": 2**_FRACTION_BITS - 1, "nearest": 2 ** (_FRACTION_BITS - 1), "down": 0}


def is_float8(dtype: DType) -> bool:
    """The types for which a node chooses whether to saturate."""
    return is_float(dtype) and bit_width(dtype) == 8


def convert(x: Value, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Value:
    if x.dtype == dtype:
        return x
    if x.dtype == STRING:
        parsed = dtype if is_integer(dtype) and dtype.itemsize == 8 else INT64 if is_integer(dtype) else FLOAT64
        return convert(apply(ParseNumber(parsed), x), dtype, saturate, round_mode)
    if bit_width(x.dtype) < 8:  # NumPy converts between few pairs of narrow types
        x = x.astype(FLOAT32 if is_float(x.dtype) else np.dtype(np.int8))
    if dtype == STRING:
        return apply(FormatNumber(), x)
    if dtype == POWER_OF_TWO:
        return _to_power_of_two(x.astype(FLOAT64), saturate, round_mode)
    if is_float8(dtype) and saturate:
        lowest, highest = finite_range(dtype)
        x = x.astype(FLOAT64 if x.dtype == FLOAT64 else FLOAT32).at_least(lowest).at_most(highest)
    return x.astype(dtype)


def _to_power_of_two(x: Value, saturate: int, round_mode: str) -> Value:
    """Rounds by letting the fraction carry into the exponent."""
    if round_mode not in _CARRIES:
        raise FusileError(f"its round_mode is one of {list(_CARRIES)}, not {round_mode!r}")
    lowest, highest = finite_range(POWER_OF_TWO)
    size = abs(x)
    bits = apply(BitCast(INT64), size.at_least(lowest).at_most(highest)) + _CARRIES[round_mode]
    exponent = apply(ShiftRight(), bits, bits.like(_FRACTION_BITS)) - (1023 - 127)  # the two types' biases
    invalid = apply(IsNaN(), x) if saturate else ~((size >= lowest) & (size <= highest))
    return apply(BitCast(POWER_OF_TWO), where(invalid, 0xFF, exponent).astype(UINT8))
