"""The discrete Fourier transform."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dims import Size, static
from fusile.ir.dtypes import Array, is_float, working_type
from fusile.ir.guards import Guard
from fusile.ir.op import Op
from fusile.ir.shape import Shape


@dataclass(frozen=True)
class Fourier(Op, name="fourier"):
    """Transforms a tensor of [..., samples, parts], whose parts are the real one and perhaps the imaginary one.

    The signal is cut, or padded with zeros, to `length`. With `onesided` it is real, and the spectrum lacks the
    half that mirrors the other.
    """

    length: Size
    inverse: bool = False
    onesided: bool = False

    def infer(self, x: Shape) -> Shape:
        if x.rank < 2 or not is_float(x.dtype):
            raise FusileError(f"it takes floats of [..., samples, parts], not {x}")
        samples = self.length // 2 + 1 if self.onesided and not self.inverse else self.length
        return Shape(x.dtype, (*x.dims[:-2], samples, 1 if self.onesided and self.inverse else 2))

    def requires(self, x: Shape) -> Iterator[Guard]:
        yield Guard(1, "<=", self.length, "a transform cannot have length {1}")
        yield Guard(1, "<=", x.dims[-1], "a sample has one or two parts, not {1}")
        yield Guard(x.dims[-1], "<=", 2, "a sample has one or two parts, not {0}")

    def evaluate(self, x: Array) -> Array:
        x, length = x.astype(working_type(x.dtype), copy=False), static(self.length)
        signal = x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]
        if self.onesided and self.inverse:
            return np.fft.irfft(signal, length)[..., None]
        if self.onesided and x.shape[-1] == 1:
            result = np.fft.rfft(signal, length)
        else:
            result = np.fft.ifft(signal, length) if self.inverse else np.fft.fft(signal, length)
            result = result[..., : length // 2 + 1] if self.onesided else result
        return np.stack([result.real, result.imag], -1)
