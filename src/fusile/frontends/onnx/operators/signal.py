"""Fourier transforms and filter banks. The window functions come from ONNX's own definitions."""

import numpy as np

from fusile.builder.fourier import transform
from fusile.builder.value import Value, constant, iota
from fusile.errors import FusileError
from fusile.frontends.onnx.reader import element_type
from fusile.frontends.onnx.registry import Sizes, imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dims import Size, at_most
from fusile.ir.guards import Guard
from fusile.ops.fourier import Fourier


@imports("DFT", since=20)
def dft(x: Value, dft_length: Sizes = (), axis: int = -2, *, inverse: int = 0, onesided: int = 0) -> Value:
    if (axis := x.axis(axis)) == x.rank - 1:
        raise FusileError("it cannot transform the last axis, which holds the real and imaginary parts")
    samples = x.dims[axis]
    [length] = dft_length or [2 * (samples - 1) if inverse and onesided else samples]
    if at_most(length, samples):
        x = x.slice(axis, 0, length)
    return transform(x.move_axis(axis, -2), Fourier(length, bool(inverse), bool(onesided))).move_axis(-2, axis)


@imports("DFT")
def dft_of_first_signal_axis(
    x: Value, dft_length: Sizes = (), *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Value:
    return dft(x, dft_length, axis, inverse=inverse, onesided=onesided)


@imports("STFT")
def short_time_transform(
    site: Site,
    signal: Value,
    frame_step: Sizes,
    window: Value | None = None,
    frame_length: Sizes = (),
    *,
    onesided: int = 1,
) -> Value:
    if signal.rank == 2:  # PyTorch exports a real signal without its last axis
        signal = signal.unsqueeze(2)
    samples, [step] = signal.dims[1], frame_step
    length: Size = window.dims[0] if window is not None else frame_length[0] if frame_length else samples
    if frame_length:
        site.assume(Guard(length, "==", frame_length[0], "a window of {} does not fit frames of {}"))
    site.assume(Guard(1, "<=", step, "the frame step cannot be {1}"))
    site.assume(Guard(length, "<=", samples, "a frame of {} samples is longer than the signal of {}"))
    starts = iota((samples - length) // step + 1) * step
    frames = signal.gather(starts.unsqueeze(1) + iota(length), axis=1)
    if window is not None:
        frames = frames * window.unsqueeze(1)
    return transform(frames, Fourier(length, onesided=bool(onesided)))


@imports("MelWeightMatrix")
def mel_weight_matrix(
    bands: int, dft_length: int, sample_rate: int, lower_edge: float, upper_edge: float, *, output_datatype: int = 1
) -> Value:
    """Triangles between points that are evenly spaced in mels, and rounded down to whole bins."""
    if min(bands, dft_length, sample_rate - 1) < 0 or not 0 <= lower_edge <= upper_edge:
        raise FusileError("it needs positive sizes, and a lower edge between 0 and the upper edge")
    lowest, highest = np.log1p(np.array([lower_edge, upper_edge]) / 700)  # the mel scale's factor cancels
    hertz = 700 * np.expm1(np.linspace(lowest, highest, bands + 2, endpoint=False))
    points = (dft_length + 1) * hertz // sample_rate
    left, peak, right = points[:-2], points[1:-1], points[2:]
    offset = np.arange(dft_length // 2 + 1)[:, None] - peak
    reach = np.where(offset < 0, peak - left, right - peak)
    return constant(np.maximum(0, 1 - abs(offset) / np.maximum(reach, 1)), element_type(output_datatype))
