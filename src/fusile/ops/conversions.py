"""Changes of type that are not arithmetic: of bit patterns, and between numbers and text."""

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from fusile.errors import FusileError, OperandError
from fusile.ir.dtypes import STRING, Array, DType, as_dtype, is_float, is_integer, working_type
from fusile.ir.shape import Shape
from fusile.ops.pointwise import Pointwise


def bit_width(dtype: DType) -> int:
    """The bits that count. A type narrower than a byte still takes up one."""
    if is_integer(dtype) or is_float(dtype):
        return int((ml_dtypes.iinfo(dtype) if is_integer(dtype) else ml_dtypes.finfo(dtype)).bits)
    return 8 * dtype.itemsize


@dataclass(frozen=True)
class Retype(Pointwise):
    dtype: DType

    def __post_init__(self) -> None:
        vars(self).update(dtype=as_dtype(self.dtype))


class BitCast(Retype, name="bitcast"):
    """The same bits as another type of their width. As a boolean, all but zero is true."""

    domain = "numbers or booleans"

    def result_type(self, x: Shape) -> DType:
        if self.dtype == STRING or bit_width(x.dtype) != bit_width(self.dtype):
            raise FusileError(f"the bits of {x.dtype} do not fit {self.dtype}")
        return self.dtype

    def evaluate(self, x: Array) -> Array:
        return np.asarray(x.view(np.uint8) != 0) if self.dtype == np.bool_ else x.view(self.dtype)


class ParseNumber(Retype, name="parse_number"):
    """Reads decimal text. An integer loses any fraction."""

    domain = "anything"

    def result_type(self, x: Shape) -> DType:
        if x.dtype != STRING or self.dtype.kind not in "iuf":
            raise FusileError(f"it turns strings into numbers, not {x.dtype} into {self.dtype}")
        return self.dtype

    def evaluate(self, x: Array) -> Array:
        return np.array([self._parse(text) for text in x.flat], self.dtype).reshape(x.shape)

    def _parse(self, text: str) -> Any:
        try:
            exact = is_integer(self.dtype) and text.strip().lstrip("+-").isdigit()
            return self.dtype.type(int(text) if exact else float(text))
        except (ValueError, OverflowError):
            raise OperandError(f"{text!r} is not a number of type {self.dtype}") from None


class FormatNumber(Pointwise, name="format_number"):
    """The shortest plain decimal that reads back as the same number, or else INF, -INF or NaN."""

    domain = "numbers or booleans"

    def result_type(self, x: Shape) -> DType:
        return STRING

    def evaluate(self, x: Array) -> Array:
        spell = _spell_float if is_float(x.dtype) else lambda number: str(int(number))
        return np.array([spell(number) for number in x.astype(working_type(x.dtype)).flat], STRING).reshape(x.shape)


def _spell_float(number: Any) -> str:
    return "NaN" if math.isnan(number) else np.format_float_positional(number, trim="-").upper()
