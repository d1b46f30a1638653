"""Floats of 8 bits, which kernels hold as bytes. Few GPUs convert them, and those saturate where NumPy does not."""

import math

import ml_dtypes
import numpy as np

from fusile.ir.dtypes import FLOAT16, FLOAT32, INT16, INT32, UINT8, DType
from fusile.targets.gpu.codegen.value import Value

_SIGN, _NAN = 0x80, 0x7F


def _infinity(dtype: DType) -> int:
    """The code of what is too large. A type without infinities has its one NaN there."""
    return int(np.array(math.inf).astype(dtype).view(UINT8))


def encoded(x: Value, dtype: DType) -> Value:
    """Float32, rounded to the nearest."""
    form, bits = ml_dtypes.finfo(dtype), abs(x).bits_as(INT32)
    dropped = 23 - form.nmant
    nearest = (bits + ((bits >> dropped) & 1) + ((1 << dropped - 1) - 1)) >> dropped
    normal = (nearest - (126 + form.minexp << form.nmant)).call("tl.minimum", _infinity(dtype))
    carrier = x.like(2.0 ** (form.minexp + dropped))  # its last bit is worth the least subnormal
    subnormal = (abs(x) + carrier).bits_as(INT32) - carrier.bits_as(INT32)
    code = x.is_nan().select(_NAN, (abs(x) < 2.0**form.minexp).select(subnormal, normal))
    return (code | ((x.bits_as(INT32) >> 24) & _SIGN)).to(dtype)


def decoded(x: Value) -> Value:
    """As float16, which holds every one."""
    form, code = ml_dtypes.finfo(x.dtype), x.to(INT32)
    half = (((code & _SIGN) << 8) | ((code & _NAN) << 10 - form.nmant)).to(INT16).bits_as(FLOAT16)
    if _infinity(x.dtype) != _NAN:  # it is the upper byte of float16
        return half
    return (code & _NAN).equals(_NAN).select(math.nan, half.to(FLOAT32) * 2.0 ** (form.minexp + 14)).to(FLOAT16)
