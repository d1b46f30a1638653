"""The values that weights may take. Weights are [stack, depth, channels], and a group runs along the depth."""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from fusile.ir.dtypes import BFLOAT16, FLOAT32, INT8, UINT8, Array, DType, finite_range, is_integer

UINT4 = np.dtype(ml_dtypes.uint4)
FLOAT8 = np.dtype(ml_dtypes.float8_e4m3fn)

_SPANS = 15, 14.5, 15.5, 16, 16.5, 17, 17.5, 18.25  # steps in a group's range. Beyond 15, its ends are clipped
_SEARCHED_AT_ONCE = 1 << 16  # weights, which stay in cache


@dataclass(frozen=True)
class Format:
    name: str
    dtype: DType
    low: float
    high: float
    spread: float | None = None  # the root mean square beyond which levels keep to half their range

    @staticmethod
    def int8(limit: int = 127, spread: float | None = None) -> "Format":
        return Format("int8", INT8, -limit, limit, spread)

    def peaks(self, groups: Array) -> Array:
        """For [..., weights, channels], what the highest level stands for."""
        peaks = np.maximum(groups.max(-2, keepdims=True), -groups.min(-2, keepdims=True))
        if self.spread is None:
            return np.asarray(peaks)
        roots = np.sqrt(np.mean((groups / usable_scale(peaks)) ** 2, -2, keepdims=True))
        return np.asarray(peaks * (roots * (self.high / self.spread)).clip(1, 2 * self.high / (self.high + 1)))

    def scales(self, peaks: Array | float) -> Array:
        """Those of a float format are powers of two, which lose nothing and leave exact bfloat16 values."""
        scales = usable_scale(peaks / self.high)
        return scales if is_integer(self.dtype) else np.asarray(np.exp2(np.ceil(np.log2(scales, dtype=float))), FLOAT32)

    def nearest(self, weights: Array, scales: Array, zeros: Array | None) -> Array:
        """The levels less their zero points, as floats."""
        if zeros is not None:
            return np.asarray(np.minimum(np.maximum(np.rint(weights / scales), self.low - zeros), self.high - zeros))
        steps = (weights / scales).clip(self.low, self.high)
        return np.asarray(np.rint(steps) if is_integer(self.dtype) else steps.astype(self.dtype).astype(FLOAT32))


INT4, FP8 = Format("int4", UINT4, 0, 15), Format("fp8", FLOAT8, *finite_range(FLOAT8))


@dataclass(frozen=True)
class Rounded:
    """`steps * scales`, where the levels that are stored are `steps + zeros`."""

    format: Format
    steps: Array  # [stack, groups, weights in a group, channels]
    scales: Array  # [stack, groups, 1, channels]
    zeros: Array | None = None  # likewise

    @property
    def values(self) -> Array:
        return np.asarray(self.steps * self.scales).reshape(len(self.steps), -1, self.steps.shape[-1])

    @property
    def operands(self) -> list[Array]:
        """Of `dequantizelinear`, as they are stored."""
        if self.zeros is None:
            return [self.steps.astype(self.format.dtype), self.scales]
        levels, zeros = (x.astype(UINT8).view(self.format.dtype) for x in (self.steps + self.zeros, self.zeros))
        return [levels, self.scales.astype(BFLOAT16), zeros]

    def channels(self, start: int, stop: int) -> "Rounded":
        zeros = None if self.zeros is None else self.zeros[..., start:stop]
        return replace(self, steps=self.steps[..., start:stop], scales=self.scales[..., start:stop], zeros=zeros)


def usable_scale(scale: Array | float) -> Array:
    """Zeros have no scale of their own, and dividing by a subnormal one overflows."""
    scale = np.asarray(scale, FLOAT32)
    return np.where(np.abs(scale) < np.finfo(FLOAT32).tiny, FLOAT32.type(1), scale)


def round_to_nearest(weights: Array, format: Format, group: int | None = None, powers: Array | None = None) -> Rounded:
    """`powers` are the mean squares of the inputs, as [stack, depth], if they are known."""
    stack, depth, channels = weights.shape
    groups = weights.reshape(stack, -1, group or depth, channels)
    if format != INT4:
        scales = format.scales(format.peaks(groups))
        return Rounded(format, format.nearest(groups, scales, None), scales)
    flat, width = groups.reshape(-1, *groups.shape[2:]), max(_SEARCHED_AT_ONCE // groups.shape[2], 1)
    height, steps = max(width // channels, 1), np.empty(flat.shape, FLOAT32)
    scales, zeros = (np.empty((len(flat), 1, channels), FLOAT32) for _ in range(2))
    shares = None if powers is None else _shares(powers.reshape(len(flat), -1, 1))
    for top, left in np.ndindex(-(-len(flat) // height), -(-channels // width)):
        part = np.s_[top * height : (top + 1) * height, :, left * width : (left + 1) * width]
        some = np.ascontiguousarray(flat[part])
        scales[part], zeros[part] = _searched(some, None if shares is None else shares[part[0]])
        steps[part] = INT4.nearest(some, scales[part], zeros[part])
    return Rounded(INT4, *(x.reshape(*groups.shape[:2], -1, channels) for x in (steps, scales, zeros)))


def _shares(powers: Array) -> Array:
    """Of each place in its group's error. None is ignored, since other data may use it."""
    shares = powers / np.maximum(powers.mean(1, keepdims=True), np.finfo(powers.dtype).tiny)
    return np.asarray(shares + 0.1, FLOAT32)


def _searched(groups: Array, shares: Array | None) -> tuple[Array, Array]:
    """For [groups, weights, channels], the scales and zero points of four bits that leave the least error.

    Without data, large weights count for more: a model relies most on them, so they must not be clipped lightly.
    The scales are bfloat16 values.
    """
    low, high = groups.min(1, keepdims=True, initial=0), groups.max(1, keepdims=True, initial=0)
    unit = usable_scale(high / INT4.high - low / INT4.high)
    groups, middle = groups / unit, (low / unit + high / unit) / 2
    if shares is None:
        shares = groups**2 + (groups**2).mean(1, keepdims=True)
    errors, candidates = [], []
    for span in _SPANS:
        scales = usable_scale((unit * FLOAT32.type(INT4.high / span)).astype(BFLOAT16))
        step = scales / unit
        zeros = np.rint(INT4.high / 2 - middle / step).clip(INT4.low, INT4.high)
        misses = INT4.nearest(groups, step, zeros) * step - groups
        errors.append((misses * misses * shares).sum(1, keepdims=True))
        candidates.append((scales, zeros))
    best = np.argmin(errors, axis=0)
    scales, zeros = (np.choose(best, each) for each in zip(*candidates, strict=True))
    return scales, zeros
