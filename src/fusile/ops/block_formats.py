"""GGUF's block formats for weights. A block is a record of scales and of codes that are packed into bytes."""

import math
import tomllib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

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
_NUDGE = np.float32(0.125)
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
        values = decode(*(field if field.dtype.kind == "u" else field.astype(FLOAT32) for field in fields))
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
    """A scale is a float with four bits of exponent and three of fraction. Its NaN counts as 0."""
    exponent, fraction = (scales >> 3 & 15).astype(np.int32), (scales & 7).astype(FLOAT32)
    halves = np.ldexp(np.where(exponent, fraction + 8, fraction), np.maximum(exponent, 1) - 11)
    return _spread(np.where(scales == 127, 0, halves), 16) * _TWICE_FLOAT4[_codes(data, 4, 8)]


@cache
def _codebook(name: str) -> Array:
    book = tomllib.loads(resources.files("fusile.ops").joinpath("block_codebooks.toml").read_text())[name]
    return np.array([[book["levels"][int(digit)] for digit in entry] for entry in book["entries"].split()], FLOAT32)


def _vectors(book: str, low: Array, high: Array | int = 0) -> Array:
    """The entries of a codebook, end to end. `high` holds the bits of their indices from the ninth on."""
    return _codebook(book)[low + 256 * np.asarray(high, np.int32)].reshape(len(low), -1)


def _fields(words: Array, bits: int) -> Array:
    """The four lowest fields of each word."""
    return np.asarray(words[..., None] >> bits * np.arange(4) & 2**bits - 1).reshape(len(words), -1)


def _signs(data: Array) -> Any:
    return 1 - 2 * _codes(data, 1, 1)


def _even_signs(sevens: Array) -> Any:
    """Seven bits give eight signs, of which an even number is negative."""
    return _signs((sevens | (np.bitwise_count(sevens) & 1) << 7).astype(UINT8))


def _odd_multiples(scale: Array, factors: Array) -> Array:
    """`scale` times 1, 3, 5 and so on, for each of the 256 elements."""
    return _spread(scale * (2 * factors + 1).astype(FLOAT32), 256 // factors.shape[1])


@_format("iq1_s", 256, "f2, 32u1, 8u2")
def _iq1_s(scale: Array, low: Array, words: Array) -> Any:
    nudges = _spread(np.where(words >> 15, -_NUDGE, _NUDGE), 32)
    return _odd_multiples(scale, words >> 12 & 7) * (_vectors("iq1_s", low, _fields(words, 3)) + nudges)


@_format("iq1_m", 256, "32u1, 16u1, 4u2")
def _iq1_m(low: Array, nibbles: Array, words: Array) -> Any:
    """The block's scale is a float16 that is spread over the top four bits of the words."""
    scale = (words >> 12 << np.arange(0, 16, 4)).sum(1, np.uint16, keepdims=True).view(np.float16).astype(FLOAT32)
    high = _codes(nibbles, 4, 1)
    nudges = _spread(np.where(high >> 3, -_NUDGE, _NUDGE), 8)
    return _odd_multiples(scale, _fields(words, 3)) * (_vectors("iq1_s", low, high & 7) + nudges)


@_format("iq2_xxs", 256, "f2, 16u4")
def _iq2_xxs(scale: Array, pairs: Array) -> Any:
    indices, words = _fields(pairs[:, ::2], 8), pairs[:, 1::2]
    return _odd_multiples(scale / 8, words >> 28) * _vectors("iq2_xxs", indices) * _even_signs(_fields(words, 7))


@_format("iq2_xs", 256, "f2, 32u2, 8u1")
def _iq2_xs(scale: Array, words: Array, factors: Array) -> Any:
    return _odd_multiples(scale / 8, _codes(factors, 4, 1)) * _vectors("iq2_xs", words & 511) * _even_signs(words >> 9)


@_format("iq2_s", 256, "f2, 32u1, 32u1, 8u1, 8u1")
def _iq2_s(scale: Array, low: Array, signs: Array, high: Array, factors: Array) -> Any:
    return _odd_multiples(scale / 8, _codes(factors, 4, 1)) * _vectors("iq2_s", low, _codes(high, 2, 1)) * _signs(signs)


@_format("iq3_xxs", 256, "f2, 64u1, 8u4")
def _iq3_xxs(scale: Array, indices: Array, words: Array) -> Any:
    return _odd_multiples(scale / 4, words >> 28) * _vectors("iq3_xxs", indices) * _even_signs(_fields(words, 7))


@_format("iq3_s", 256, "f2, 64u1, 8u1, 32u1, 4u1")
def _iq3_s(scale: Array, low: Array, high: Array, signs: Array, factors: Array) -> Any:
    return _odd_multiples(scale, _codes(factors, 4, 1)) * _vectors("iq3_s", low, _codes(high, 1, 1)) * _signs(signs)
