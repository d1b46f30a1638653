"""Transposed convolution by the sub-pixel method, which multiplies by no inserted zeros.

Tap `k` carries input `i` to output `i * stride + k * dilation`. So the outputs of one phase, which is their position
modulo the stride, are an ordinary stride-1 convolution of the input with some of the taps. Phases whose windows
lie alike share a convolution, as further filters. If the stride divides an undilated window, all of them do.
"""

import math
from dataclasses import dataclass
from itertools import groupby

from fusile.builder.context import Context
from fusile.builder.normalization import per_channel
from fusile.builder.value import Value, apply, concat, constant, from_sizes
from fusile.builder.windows import split_padding
from fusile.errors import FusileError
from fusile.ir.dims import Size, ceil_divide, maximum, product
from fusile.ir.dtypes import INT64
from fusile.ir.guards import Guard
from fusile.ops.window import Convolution


@dataclass(frozen=True)
class Phases:
    """Neighbouring phases that read the same inputs. A frame is one output of every phase."""

    taps: list[list[int]]  # of each phase, in the order of those inputs
    lags: list[int]  # how far each of those inputs lies behind the frame


@dataclass(frozen=True)
class Axis:
    """A spatial axis. The result keeps `length` of its outputs, from `start` on."""

    window: int
    stride: int
    dilation: int
    start: Size
    length: Size

    @property
    def first_frame(self) -> Size:
        return self.start // self.stride

    @property
    def frames(self) -> Size:
        return ceil_divide(self.start + self.length, self.stride) - self.first_frame

    @property
    def phases(self) -> list[Phases]:
        def lags(taps: list[int]) -> list[int]:
            return [tap * self.dilation // self.stride for tap in taps]

        taps_by_phase: list[list[int]] = [[] for _ in range(self.stride)]
        for tap in reversed(range(self.window)):
            taps_by_phase[tap * self.dilation % self.stride].append(tap)
        return [Phases(list(alike), shared) for shared, alike in groupby(taps_by_phase, lags)]


def transposed_convolution(
    context: Context,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: tuple[int, ...] = (),
    group: int = 1,
    output_padding: tuple[int, ...] = (),
    output_shape: tuple[int, ...] = (),
    pads: tuple[int, ...] = (),
    strides: tuple[int, ...] = (),
) -> Value:
    rank = x.rank - 2
    strides, dilations, pads = strides or (1,) * rank, dilations or (1,) * rank, pads or (0, 0) * rank
    output_padding, output_shape = output_padding or (0,) * rank, output_shape[-rank:]
    if rank < 1 or weights.rank != x.rank or group < 1:
        raise FusileError(f"weights of {weights.shape} in {group} groups do not fit the input {x.shape}")
    if {len(strides), len(dilations), len(pads) / 2, len(output_padding), len(output_shape) or rank} != {rank}:
        raise FusileError(f"its attributes do not fit {rank} spatial axes")
    if min(strides + dilations) < 1 or min(pads + output_padding) < 0:
        raise FusileError("strides and dilations must be positive, and padding cannot be negative")
    context.assume(Guard(x.dims[1], "==", weights.dims[0], "the input has {} channels, but the weights take {}"))

    axes = []
    for at, window in enumerate(context.constant(from_sizes(weights.dims[2:])).tolist()):
        size, stride = x.dims[2 + at], strides[at]
        full = (size - 1) * stride + (window - 1) * dilations[at] + 1 + output_padding[at]
        start: Size = pads[at]
        length = full - pads[at] - pads[rank + at]
        if output_shape or auto_pad not in ("", "NOTSET", "VALID"):
            length = output_shape[at] if output_shape else size * stride
            side = "SAME_LOWER" if auto_pad in ("", "NOTSET", "VALID") else auto_pad
            start, _ = split_padding(maximum(0, full - length), side)
        context.assume(Guard(0, "<=", length, "the padding leaves an output of size {1}"))
        axes.append(Axis(window, stride, dilations[at], start, length))

    grouped = weights.reshape(group, weights.dims[0] // group, *weights.dims[1:])
    y = _all_phases(x, grouped, bias, axes, [])
    y = y.reshape(x.dims[0], *(axis.frames * axis.stride for axis in axes), y.dims[-1]).move_axis(-1, 1)
    for at, axis in enumerate(axes, 2):
        y = _cropped(y, at, axis.start % axis.stride, axis.length)
    return y


def _all_phases(x: Value, weights: Value, bias: Value | None, axes: list[Axis], chosen: list[Phases]) -> Value:
    """[batch, frames, phases, frames, phases, ..., channels]: the `chosen` phases of the first axes, all of the rest.

    Channels come last because a convolution's result lies that way on a CPU. With one axis, this is then a view.
    """
    if len(chosen) == len(axes):
        return _convolve(x, weights, bias, axes, chosen)
    parts = [_all_phases(x, weights, bias, axes, [*chosen, phases]) for phases in axes[len(chosen)].phases]
    return concat(parts, 2 + 2 * len(chosen)) if len(parts) > 1 else parts[0]


def _convolve(x: Value, weights: Value, bias: Value | None, axes: list[Axis], chosen: list[Phases]) -> Value:
    """One convolution, from weights of [groups, inputs, outputs, *window]. The result is as in `_all_phases`."""
    rank, (groups, inputs, outputs) = len(axes), weights.dims[:3]
    counts, frames = [len(phases.taps) for phases in chosen], [axis.frames for axis in axes]
    result = (x.dims[0], *(size for pair in zip(frames, counts, strict=True) for size in pair), groups * outputs)
    if not all(phases.lags for phases in chosen):
        return (x.like(0) if bias is None else bias).broadcast(*result)

    for at, phases in enumerate(chosen):
        weights = weights.gather(constant(phases.taps, INT64), 3 + 2 * at)
    weights = weights.transpose(0, *range(3, weights.rank, 2), 2, 1, *range(4, weights.rank, 2))
    weights = weights.reshape(groups * product(counts) * outputs, inputs, *weights.dims[-rank:])

    before = [phases.lags[0] - axis.first_frame for axis, phases in zip(axes, chosen, strict=True)]
    after = [
        axis.first_frame + axis.frames - phases.lags[-1] - size
        for axis, phases, size in zip(axes, chosen, x.dims[2:], strict=True)
    ]
    assert isinstance(groups, int)
    gaps = tuple(axis.dilation // math.gcd(axis.dilation, axis.stride) for axis in axes)
    pads = tuple(maximum(0, pad) for pad in before + after)
    y = apply(Convolution(dilations=gaps, pads=pads, groups=groups), x, weights)
    if bias is not None:
        repeated = bias.reshape(groups, 1, outputs).broadcast(groups, product(counts), outputs)
        y = y + per_channel(repeated.reshape(y.dims[1]), y)
    for at in range(rank):
        y = _cropped(y, 2 + at, pads[at] - before[at], frames[at])

    y = y.reshape(x.dims[0], groups, *counts, outputs, *frames)
    interleaved = (axis for at in range(rank) for axis in (3 + rank + at, 2 + at))
    return y.transpose(0, *interleaved, 1, 2 + rank).reshape(*result)


def _cropped(x: Value, axis: int, start: Size, length: Size) -> Value:
    return x if length == x.dims[axis] else x.slice(axis, start, start + length)
