"""Eight-bit floats, for which a CPU has no instructions."""

from dataclasses import dataclass

from fusile.ir.dtypes import Array, DType
from fusile.ops.pointwise import FloatFunction


@dataclass(frozen=True)
class RoundToFloat8(FloatFunction, name="round_to_float8"):
    """Float32 as it would come back from `dtype`, within whose range it must be."""

    dtype: DType

    def evaluate(self, x: Array) -> Array:
        return x.astype(self.dtype).astype(x.dtype)
