"""Numbers of 2, 4 or 8 bits that fill each byte from its low end."""

import numpy as np

from fusile.builder.value import Value, apply, constant
from fusile.errors import FusileError
from fusile.ir.dtypes import (
    UINT8,
    Array,
)
from fusile.ops.pointwise import (
    ShiftRight,
)


def unpack_weights(packed: Array, bits: int, rows: int, count: int) -> Array:
    """[rows, count]: the first fields of each row."""
    if packed.dtype != UINT8 or packed.size % rows or packed.size // rows * 8 < count * bits:
        raise FusileError(
            f"{packed.dtype}{list(packed.shape)} does not hold {rows} rows of {count} fields of {bits} bits"
        )
    packed = packed.reshape(rows, -1)
    fields = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-1).reshape(rows, -1)[:, :count]


def unpack_fields(packed: Value, bits: int) -> Value:
    """Along the last axis, during the run."""
    shifted = apply(ShiftRight(), packed.unsqueeze(-1), constant(range(0, 8, bits), UINT8))
    return (shifted & (1 << bits) - 1).reshape(*packed.dims[:-1], packed.dims[-1] * (8 // bits))
