"""The geometry that all sliding windows share."""

from collections.abc import Sequence

from fusile.builder.context import Context
from fusile.builder.value import Value, apply, iota
from fusile.errors import FusileError
from fusile.ir.dims import Size, ceil_divide, maximum, minimum
from fusile.ir.guards import Guard
from fusile.ir.shape import Dims
from fusile.ops.window import Pool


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
        strides: Sequence[int] = (),
        dilations: Sequence[int] = (),
        ceil_mode: int = 0,
    ) -> None:
        self.spatial, self.window, rank = tuple(spatial), tuple(window), len(spatial)
        self.strides, self.dilations = tuple(strides) or (1,) * rank, tuple(dilations) or (1,) * rank
        pads = pads or (0, 0) * rank
        if not rank or {len(window), len(self.strides), len(self.dilations), len(pads) / 2} != {rank}:
            raise FusileError(f"its window, strides, dilations and pads do not fit {rank} spatial axes")
        if min(self.strides + self.dilations) < 1:
            raise FusileError("strides and dilations must be positive")
        self.spans = [(taps - 1) * gap + 1 for taps, gap in zip(window, self.dilations, strict=True)]
        self.before, self.after = list(pads[:rank]), list(pads[rank:])
        self.overhang: list[Size] = [0] * rank  # how far the last window reaches past the padding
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

    def keep_long_windows(self, context: Context) -> None:
        """A pool counts its steps toward zero. So a window that overshoots by less than a stride still has a place."""
        for axis, (size, span, stride) in enumerate(zip(self.spatial, self.spans, self.strides, strict=True)):
            slack = self.before[axis] + size + self.after[axis] - span
            if stride > 1 and not context.guess(Guard(0, "<=", slack, "the window is larger than the padded input")):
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
