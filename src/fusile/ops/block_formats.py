"""GGUF's block formats for weights. A block is a record of scales and of codes that are packed into bytes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from fusile.errors import FusileError
from fusile.ir.dtypes import FLOAT32, UINT8, Array, DType
from fusile.ir.guards import Guard
from fusile.ir.op import Op
from fusile.ir.shape import Shape

Decoder = Callable[..., Any]  # from a matrix for each field, with a row for each block, to such a matrix of values


class BlockFormat(NamedTuple):
    elements: int
    record: DType
    decode: Decoder


FORMATS: dict[str, BlockFormat] = {}

_NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], FLOAT32)
_TWICE_FLOAT4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], FLOAT32)


@dataclass(frozen=True)
class DequantizePacked(Op, name="dequantize_packed"):
    """Decodes a vector of bytes, block by block, into float32."""

    format: str
    dims: tuple[int, ...]

    def infer(self, x: Shape) -> Shape:
        if self.format not in FORMATS:
            raise FusileError(f"the format {self.format!r} is not one of {', '.join(FORMATS)}")
        if (x.dtype, x.rank) != (UINT8, 1):
            raise FusileError(f"it takes a vector of bytes, not {x}")
        if not self.dims or self.dims[-1] % FORMATS[self.format].elements:
            raise FusileError(f"the rows of {list(self.dims)} are not whole blocks of {self.format}")
        return Shape(FLOAT32, self.dims)

    def requires(self, x: Shape) -> Iterator[Guard]:
        elements, record, _ = FORMATS[self.format]
        yield Guard(x.dims[0], "==", math.prod(self.dims) // elements * record.itemsize, "it has {} bytes, not {}")

    def evaluate(self, x: Array) -> Array:
        if not x.size:
            return np.empty(self.dims, FLOAT32)
        _, record, decode = FORMATS[self.format]
        blocks = np.ascontiguousarray(x).view(record)
        fields = (blocks[name].reshape(len(blocks), -1) for name in record.names or ())
        values = decode(*(field if field.dtype == UINT8 else field.astype(FLOAT32) for field in fields))
        return np.asarray(values).reshape(self.dims)


def _format(name: str, elements: int, record: str) -> Callable[[Decoder], Decoder]:
    """Registers a decoder whose parameters are the fields of `record`, which is in NumPy's notation."""

    def register(decode: Decoder) -> Decoder:
        FORMATS[f"gguf:{name}"] = BlockFormat(elements, np.dtype(record).newbyteorder("<"), decode)
        return decode

    return register


def _codes(data: Array, bits: int, run: int) -> Array:
    """Each `run` of bytes holds that many codes in its lowest bits, the next ones in the bits above, and so on."""
    shifts = np.arange(0, 8, bits, dtype=UINT8)[:, None]
    codes = (data.reshape(len(data), -1, 1, run) >> shifts) & (2**bits - 1)
    return np.asarray(codes.reshape(len(data), -1), np.int8)


def _trits(data: Array, count: int) -> Array:
    """Each byte is a fraction of 256, whose first ternary digits are the codes."""
    shifted = data[:, None, :] * (3 ** np.arange(count, dtype=UINT8))[:, None]
    return np.asarray(shifted.astype(np.int16) * 3 >> 8).reshape(len(data), -1)


def _spread(scales: Array, count: int) -> Array:
    """Each scale, for `count` codes in a row."""
    return np.repeat(scales, count, axis=1)


@_format("q1_0", 128, "f2, 16u1")
def _q1_0(scale: Array, data: Array) -> Any:
    return scale * (2 * _codes(data, 1, 1) - 1)


@_format("q2_0", 64, "f2, 16u1")
def _q2_0(scale: Array, data: Array) -> Any:
    return scale * (_codes(data, 2, 1) - 1)


@_format("q4_0", 32, "f2, 16u1")
def _q4_0(scale: Array, data: Array) -> Any:
    return scale * (_codes(data, 4, 16) - 8)


@_format("q4_1", 32, "f2, f2, 16u1")
def _q4_1(scale: Array, offset: Array, data: Array) -> Any:
    return scale * _codes(data, 4, 16) + offset


@_format("q5_0", 32, "f2, 4u1, 16u1")
def _q5_0(scale: Array, high: Array, low: Array) -> Any:
    return scale * (16 * _codes(high, 1, 1) + _codes(low, 4, 16) - 16)


@_format("q5_1", 32, "f2, f2, 4u1, 16u1")
def _q5_1(scale: Array, offset: Array, high: Array, low: Array) -> Any:
    return scale * (16 * _codes(high, 1, 1) + _codes(low, 4, 16)) + offset


@_format("q8_0", 32, "f2, 32i1")
@_format("q8_k", 256, "f4, 256i1, 16i2")
def _q8_0(scale: Array, codes: Array, *sums: Array) -> Any:
    return scale * codes


@_format("q8_1", 32, "f2, f2, 32i1")
def _q8_1(scale: Array, total: Array, codes: Array) -> Any:
    return scale * codes


@_format("q2_k", 256, "16u1, 64u1, f2, f2")
def _q2_k(factors: Array, data: Array, scale: Array, offset: Array) -> Any:
    return _spread(scale * (factors & 15), 16) * _codes(data, 2, 32) - _spread(offset * (factors >> 4), 16)


@_format("q3_k", 256, "32u1, 64u1, 8u1, 4u1, f2")
def _q3_k(high: Array, low: Array, factors_low: Array, factors_high: Array, scale: Array) -> Any:
    factors = 16 * _codes(factors_high, 2, 4) + _codes(factors_low, 4, 8) - 32
    return _spread(scale * factors, 16) * (4 * _codes(high, 1, 32) + _codes(low, 2, 32) - 4)


def _with_six_bit_factors(scale: Array, offset: Array, factors: Array, codes: Array) -> Any:
    """Eight factors each for the scale and the offset. The last four lend their top bits to the first four's bytes."""
    of_scale, of_offset, shared = np.split(factors, 3, axis=1)
    scales = np.hstack([of_scale & 63, of_scale >> 6 << 4 | shared & 15])
    offsets = np.hstack([of_offset & 63, of_offset >> 6 << 4 | shared >> 4])
    return _spread(scale * scales, 32) * codes - _spread(offset * offsets, 32)


@_format("q4_k", 256, "f2, f2, 12u1, 128u1")
def _q4_k(scale: Array, offset: Array, factors: Array, data: Array) -> Any:
    return _with_six_bit_factors(scale, offset, factors, _codes(data, 4, 32))


@_format("q5_k", 256, "f2, f2, 12u1, 32u1, 128u1")
def _q5_k(scale: Array, offset: Array, factors: Array, high: Array, low: Array) -> Any:
    return _with_six_bit_factors(scale, offset, factors, 16 * _codes(high, 1, 32) + _codes(low, 4, 32))


@_format("q6_k", 256, "128u1, 64u1, 16i1, f2")
def _q6_k(low: Array, high: Array, factors: Array, scale: Array) -> Any:
    return _spread(scale * factors, 16) * (16 * _codes(high, 2, 32) + _codes(low, 4, 64) - 32)


@_format("iq4_nl", 32, "f2, 16u1")
def _iq4_nl(scale: Array, data: Array) -> Any:
    return scale * _NONLINEAR[_codes(data, 4, 16)]


@_format("iq4_xs", 256, "f2, 2u1, 4u1, 128u1")
def _iq4_xs(scale: Array, factors_high: Array, factors_low: Array, data: Array) -> Any:
    factors = 16 * _codes(factors_high, 2, 1) + _codes(factors_low, 4, 1) - 32
    return _iq4_nl(_spread(scale * factors, 32), data)


@_format("tq1_0", 256, "32u1, 16u1, 4u1, f2")
def _tq1_0(first: Array, second: Array, last: Array, scale: Array) -> Any:
    return scale * (np.hstack([_trits(first, 5), _trits(second, 5), _trits(last, 4)]) - 1)


@_format("tq2_0", 256, "64u1, f2")
def _tq2_0(data: Array, scale: Array) -> Any:
    return scale * (_codes(data, 2, 32) - 1)


@_format("mxfp4", 32, "u1, 16u1")
def _mxfp4(exponent: Array, data: Array) -> Any:
    return np.ldexp(_TWICE_FLOAT4[_codes(data, 4, 16)], exponent.astype(np.int32) - 128)


@_format("nvfp4", 64, "4u1, 32u1")
def _nvfp4(scales: Array, data: Array) -> Any:
    magnitudes = np.nan_to_num((scales & 127).view(ml_dtypes.float8_e4m3fn).astype(FLOAT32))
    return _spread(magnitudes / 2, 16) * _TWICE_FLOAT4[_codes(data, 4, 8)]
