"""Convolution and pooling."""

from fusile.errors import FusileError
from fusile.frontend.operators.normalization import per_channel
from fusile.frontend.registry import Ints, imports
from fusile.frontend.value import Value, apply, constant
from fusile.ir.dims import Size, ceil_divide, maximum, minimum, product
from fusile.ir.dtypes import working_type
from fusile.ir.shape import Dims
from fusile.ops.window import Convolution, MaxPool, SumPool


def split_padding(total: Size, auto_pad: str) -> tuple[Size, Size]:
    """The padding before and after an axis."""
    if auto_pad not in ("SAME_UPPER", "SAME_LOWER"):
        raise FusileError(f"auto_pad cannot be {auto_pad!r}")
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


class Geometry:
    """The attributes that place a window, with defaults filled in and automatic padding made explicit."""

    def __init__(self, x: Value, window: Dims, auto_pad: str, pads: Dims, strides: Ints, dilations: Ints) -> None:
        self.spatial, rank = x.dims[2:], x.rank - 2
        self.strides, self.dilations = strides or (1,) * rank, dilations or (1,) * rank
        self.spans = [(taps - 1) * gap + 1 for taps, gap in zip(window, self.dilations, strict=True)]
        self.before: list[Size] = list(pads[:rank] or (0,) * rank)
        self.after: list[Size] = list(pads[rank:] or (0,) * rank)
        if auto_pad not in ("", "NOTSET", "VALID"):
            for axis, (size, span, stride) in enumerate(zip(self.spatial, self.spans, self.strides, strict=True)):
                total = maximum(0, (ceil_divide(size, stride) - 1) * stride + span - size)
                self.before[axis], self.after[axis] = split_padding(total, auto_pad)

    @property
    def pads(self) -> Dims:
        return (*self.before, *self.after)

    def overhang(self, ceil_mode: int) -> list[Size]:
        """How far the last window may reach past the padding. It never starts in the padding."""
        extra: list[Size] = []
        for size, span, stride, before, after in zip(
            self.spatial, self.spans, self.strides, self.before, self.after, strict=True
        ):
            last = minimum(ceil_divide(size + before + after - span, stride), (size + before - 1) // stride)
            extra.append(maximum(0, last * stride + span - size - before - after) if ceil_mode else 0)
        return extra

    def pads_with_overhang(self, ceil_mode: int) -> Dims:
        return (*self.before, *(a + b for a, b in zip(self.after, self.overhang(ceil_mode), strict=True)))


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
    at = Geometry(x, weights.dims[2:], auto_pad, pads, strides, dilations)
    y = apply(Convolution(strides=at.strides, dilations=at.dilations, pads=at.pads, groups=group), x, weights)
    return y if bias is None else y + per_channel(bias, y)


@imports("MaxPool")
def max_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> Value:
    at = Geometry(x, kernel_shape, auto_pad, pads, strides, dilations)
    padding = at.pads_with_overhang(ceil_mode)
    return apply(MaxPool(window=kernel_shape, strides=at.strides, dilations=at.dilations, pads=padding), x)


@imports("AveragePool")
def average_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    at = Geometry(x, kernel_shape, auto_pad, pads, strides, dilations)

    def summed(values: Value, padding: Dims) -> Value:
        return apply(SumPool(window=kernel_shape, strides=at.strides, dilations=at.dilations, pads=padding), values)

    total = summed(x.astype(working_type(x.dtype)), at.pads_with_overhang(ceil_mode))
    counted, uncounted = at.spatial, at.pads_with_overhang(ceil_mode)
    if count_include_pad:
        counted = tuple(size + a + b for size, a, b in zip(at.spatial, at.before, at.after, strict=True))
        uncounted = (*[0] * len(counted), *at.overhang(ceil_mode))
    if all(pad == 0 for pad in uncounted):
        return (total / product(kernel_shape)).astype(x.dtype)
    return (total / summed(constant(1, total.dtype).broadcast(1, 1, *counted), uncounted)).astype(x.dtype)


@imports("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return x.astype(working_type(x.dtype)).mean(*range(2, x.rank)).astype(x.dtype)


@imports("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return x.max(*range(2, x.rank))
