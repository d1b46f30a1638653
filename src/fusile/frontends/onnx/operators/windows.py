"""Convolution, and the geometry that all sliding windows share."""

from collections.abc import Sequence

from fusile.builder.value import Value, apply, concat, from_sizes, iota, where
from fusile.errors import FusileError
from fusile.frontends.onnx.operators.normalization import per_channel, widened
from fusile.frontends.onnx.operators.padding import pad_axis
from fusile.frontends.onnx.registry import Ints, Sizes, imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dims import Size, ceil_divide, maximum, minimum, product
from fusile.ir.dtypes import BOOL
from fusile.ir.guards import Guard
from fusile.ir.shape import Dims
from fusile.ops.pointwise import Sigmoid
from fusile.ops.window import Convolution, Pool


def split_padding(total: Size, auto_pad: str) -> tuple[Size, Size]:
    """The padding before and after an axis."""
    if auto_pad not in ("SAME_UPPER", "SAME_LOWER"):
        raise FusileError(f"auto_pad cannot be {auto_pad!r}")
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


class Geometry:
    """The attributes that place a window, with defaults filled in and automatic padding made explicit."""

    def __init__(
        self,
        spatial: Sequence[Size],
        window: Sequence[Size],
        auto_pad: str = "NOTSET",
        pads: Dims = (),
        strides: Ints = (),
        dilations: Ints = (),
        ceil_mode: int = 0,
    ) -> None:
        self.spatial, self.window, rank = tuple(spatial), tuple(window), len(spatial)
        self.strides, self.dilations, pads = strides or (1,) * rank, dilations or (1,) * rank, pads or (0, 0) * rank
        if not rank or {len(window), len(self.strides), len(self.dilations), len(pads) / 2} != {rank}:
            raise FusileError(f"its window, strides, dilations and pads do not fit {rank} spatial axes")
        if min(self.strides + self.dilations) < 1:
            raise FusileError("strides and dilations must be positive")
        self.spans = [(taps - 1) * gap + 1 for taps, gap in zip(window, self.dilations, strict=True)]
        self.before, self.after = list(pads[:rank]), list(pads[rank:])
        self.overhang: list[Size] = [0] * rank  # how far `ceil_mode` lets the last window reach past the padding
        self.positions: list[Size] = []
        for axis, (size, span, stride) in enumerate(zip(spatial, self.spans, self.strides, strict=True)):
            if auto_pad not in ("", "NOTSET", "VALID"):
                total = maximum(0, (ceil_divide(size, stride) - 1) * stride + span - size)
                self.before[axis], self.after[axis] = split_padding(total, auto_pad)
            slack = self.before[axis] + size + self.after[axis] - span
            if ceil_mode:  # but no window starts in the padding at the end
                last = minimum(ceil_divide(slack, stride), (self.before[axis] + size - 1) // stride)
                self.overhang[axis] = maximum(0, last * stride - slack)
            self.positions.append((slack + self.overhang[axis]) // stride + 1)

    def keep_long_windows(self, site: Site) -> None:
        """A pool counts its steps toward zero. So a window that overshoots by less than a stride still has a place."""
        for axis, (size, span, stride) in enumerate(zip(self.spatial, self.spans, self.strides, strict=True)):
            slack = self.before[axis] + size + self.after[axis] - span
            if stride > 1 and not site.guess(Guard(0, "<=", slack, "the window is larger than the padded input")):
                self.overhang[axis] = maximum(-slack, 0) % stride
                self.positions[axis] = (slack + self.overhang[axis]) // stride + 1

    @property
    def pads(self) -> Dims:
        return (*self.before, *(pad + extra for pad, extra in zip(self.after, self.overhang, strict=True)))

    def pool(self, kind: type[Pool], x: Value, pads: Dims = ()) -> Value:
        return apply(
            kind(window=self.window, strides=self.strides, dilations=self.dilations, pads=pads or self.pads), x
        )

    def places(self, axis: int) -> Value:
        """[positions, taps]: the place under each tap along one axis. Those in the padding lie outside the axis."""
        starts = iota(self.positions[axis]) * self.strides[axis] - self.before[axis]
        return starts.unsqueeze(1) + iota(self.window[axis]) * self.dilations[axis]


@imports("Conv")
def convolution(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    at = Geometry(x.dims[2:], weights.dims[2:], auto_pad, pads, strides, dilations)
    y = apply(Convolution(strides=at.strides, dilations=at.dilations, pads=at.pads, groups=group), x, weights)
    return y if bias is None else y + per_channel(bias, y)


@imports("CausalConvWithState", since=27)
def causal_convolution(
    site: Site,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    past_state: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> list[Value]:
    if activation not in ("none", "silu", "swish"):
        raise FusileError(f"the activation must be none, silu or swish, not {activation!r}")
    if (x.rank, weights.rank) != (3, 3):
        raise FusileError(f"weights of {weights.shape} do not fit the input {x.shape}")
    length, history = x.dims[2], (weights.dims[2] - 1) * dilation
    if past_state is not None:
        site.assume(Guard(past_state.dims[-1], "==", history, "the state holds {} samples, but the window needs {}"))
    samples = pad_axis(x, 2, history, 0) if past_state is None else concat([past_state, x], 2)
    channels = int(site.constant(from_sizes(weights.dims[0])))
    y = convolution(widened(samples), widened(weights), bias, dilations=(dilation,), group=channels)
    y = y if activation == "none" else y * apply(Sigmoid(), y)
    return [y.astype(x.dtype), samples.slice(2, length, length + history)]


@imports("Col2Im", since=18)
def columns_to_image(
    site: Site,
    x: Value,
    image_shape: Sizes,
    block_shape: Sizes,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """Axis by axis, each pixel gathers and adds the entries of the blocks that cover it."""
    at, rank = Geometry(image_shape, block_shape, "NOTSET", pads, strides, dilations), len(image_shape)
    if x.rank != 3:
        raise FusileError(f"it takes [batch, channels * block, blocks], not {x.shape}")
    site.assume(Guard(x.dims[2], "==", product(at.positions), "it has {} blocks, but the image takes {}"))
    y = x.reshape(x.dims[0], x.dims[1] // product(block_shape), *block_shape, *at.positions)
    y = y.transpose(0, 1, *(2 + side * rank + axis for axis in range(rank) for side in (0, 1)))
    y = y.reshape(*y.dims[:2], *(taps * count for taps, count in zip(block_shape, at.positions, strict=True)))
    for axis, count in enumerate(at.positions):
        tap = iota(block_shape[axis]).unsqueeze(1)
        start = iota(image_shape[axis]) + at.before[axis] - tap * at.dilations[axis]
        block = (start / at.strides[axis]).at_least(0).at_most(count - 1)
        covers = (block * at.strides[axis]).equals(start).reshape(*start.dims, *[1] * (rank - 1 - axis))
        entries = where(covers, y.gather(tap * count + block, 2 + axis), 0)
        y = (entries.max(2 + axis) if x.dtype == BOOL else entries.sum(2 + axis)).squeeze(2 + axis)
    return y
