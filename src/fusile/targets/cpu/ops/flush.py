"""Rounding to bfloat16 as x86 does it, in one instruction."""

import numpy as np

from fusile.ir.dtypes import BFLOAT16, Array, DType, as_dtype
from fusile.ir.shape import Shape
from fusile.ops.pointwise import Pointwise


class FlushToBfloat16(Pointwise, name="flush_to_bfloat16"):
    """From float32. Subnormal numbers become zero."""

    domain = "floats"

    def result_type(self, x: Shape) -> DType:
        return as_dtype(BFLOAT16)

    def evaluate(self, x: Array) -> Array:
        return np.where(abs(x) < np.finfo(x.dtype).smallest_normal, np.copysign(0, x), x).astype(BFLOAT16)
