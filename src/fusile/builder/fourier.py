"""Fourier transforms, of tensors that end in [samples, real and imaginary part]."""

import numpy as np

from fusile.builder.precision import computed_wide
from fusile.builder.value import Value, apply, constant
from fusile.ops.fourier import Fourier

_LONGEST_MATRIX = 512  # samples; a longer transform is quicker as an FFT, although that is a host step


@computed_wide
def transform(x: Value, fourier: Fourier) -> Value:
    """A short transform is a product with a constant matrix: the transforms of all unit impulses."""
    result = apply(fourier, x)
    *batch, samples, parts = x.dims
    if not (isinstance(samples, int) and isinstance(parts, int) and isinstance(fourier.length, int)):
        return result
    if not 0 < samples <= _LONGEST_MATRIX or fourier.length > _LONGEST_MATRIX:
        return result
    width = samples * parts
    matrix = fourier.evaluate(np.eye(width).reshape(width, samples, parts)).reshape(width, -1)
    rows = x.reshape(*batch or [1], width)
    return (rows @ constant(matrix, x.dtype)).reshape(*result.dims)
