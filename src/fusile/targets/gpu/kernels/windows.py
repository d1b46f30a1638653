"""Kernels that slide a window over each channel by itself: pools and depthwise convolutions."""

from collections.abc import Iterator, Sequence

from fusile.ir.dims import at_most
from fusile.ir.dtypes import INT8, INT32, working_type
from fusile.ir.lazy import cached_property
from fusile.ops.pointwise import Add
from fusile.ops.reduce import neutral_element
from fusile.ops.window import Convolution, MaxPool, SumPool, Windowed
from fusile.targets.gpu.codegen.kernel import Kernel
from fusile.targets.gpu.codegen.tensor import Span, Tensor, Walk, extent, walks
from fusile.targets.gpu.codegen.value import Index, Value, constant
from fusile.targets.gpu.kernels.chains import own_block
from fusile.targets.gpu.kernels.epilogue import Epilogue
from fusile.targets.gpu.kernels.registry import Writer, kernel
from fusile.targets.gpu.kernels.totals import Total
from fusile.targets.gpu.ops.narrow_products import CENTRE
from fusile.targets.gpu.planning.plans import Plan, element_plans

_UNROLLED_TAPS = 9
_PLAINLY_SUMMED = 256  # taps
_WIDEST = 64  # channels; a block of more pixels finds more of its windows in the cache


class Sliding:
    """The input of a windowed operator, as seen from some pixels of its result. Padding is masked."""

    def __init__(self, op: Windowed, x: Tensor, pixels: Span) -> None:
        k, (batch, *spatial), rank = x.kernel, pixels.path, len(op.strides)
        strided = [walk._replace(step=stride) for walk, stride in zip(spatial, op.strides, strict=True)]
        before = sum(pad * stride for pad, stride in zip(op.pads[:rank], x.shape.strides[2:], strict=True))
        self.op, self.x = op, x.at(pixels.along([batch, *strided])).moved(k.index(-before)).settled()
        places = k.unflattened(pixels.position, [walk.places for walk in pixels.path])[1:]
        nought = k.typed(pixels.position) * 0  # makes a block even of an axis with one place
        self.corners = {
            axis: k.let(nought + places[axis] * op.strides[axis] - k.index(op.pads[axis]), "corner")
            for axis in range(rank)
            if any(pad != 0 for pad in op.pads[axis::rank])
        }

    def under(self, taps: Span) -> Tensor:
        k, dilations = self.x.kernel, self.op.dilations
        x = self.x.at(taps.along([walk._replace(step=gap) for walk, gap in zip(taps.path, dilations, strict=True)]))
        offsets = k.unflattened(taps.position, [walk.places for walk in taps.path])
        for axis, corner in self.corners.items():
            place = k.let(corner + offsets[axis] * dilations[axis], "place")
            x = x.masked(place >= 0, place < k.index(x.shape.dims[2 + axis]))
        return x


def centred(x: Tensor, padding: Value | None = None) -> Value:
    """A block of uint8 less 128, as int8."""
    value = x.load()
    return ((x.mask.select(value, padding) if x.mask and padding else value) ^ CENTRE).bits_as(INT8)


@kernel(MaxPool, SumPool)
class Channelwise(Writer):
    """Rows are pixels, and columns are channels."""

    @cached_property
    def paths(self) -> tuple[list[Walk], list[Walk]]:
        return walks(self.result.dims, [0, *range(2, self.result.rank)]), walks(self.result.dims, [1])

    def plans(self, pixels: int, channels: int) -> Sequence[Plan]:
        return element_plans(pixels, channels, self.arch, _WIDEST)

    def write(
        self,
        k: Kernel,
        plan: Plan,
        result: Epilogue,
        x: Tensor,
        weights: Tensor | None = None,
        zero: Tensor | None = None,
    ) -> None:
        pixels, channels = own_block(k, plan, *self.paths)
        image, finish = Sliding(self.op, x.at(channels), pixels), result.at(pixels, channels, early=True)
        sizes = weights.shape.dims[2:] if weights else self.op.window
        window = [Walk(axis, size) for axis, size in enumerate(sizes, 2)]
        combine = Add() if isinstance(self.op, Convolution) else self.op.combine
        neutral = constant(neutral_element(combine, x.shape.dtype), INT32 if zero else working_type(x.shape.dtype))
        total = Total(k, combine, neutral.spread(plan.rows, plan.columns), not at_most(extent(window), _PLAINLY_SUMMED))
        filters = channels.along([Walk(0, self.result.dims[1])])
        padding = zero.load() if zero else None
        for tap in _taps(k, window):
            under = image.under(Span(window, tap))
            value = centred(under, padding).to(INT32) if padding else under.load()
            if weights:
                total.take_product(value, weights.at(filters, Span(window, tap)).load().to(value.dtype))
            else:
                total.take(under.mask.select(value, neutral) if under.mask and not isinstance(combine, Add) else value)
        finish(total.value)


def _taps(k: Kernel, window: Sequence[Walk]) -> Iterator[Index]:
    """A small window is unrolled, and a larger one by its rows, so that several loads are under way at once."""
    count, row = extent(window), window[-1].places
    unrolled = next((taps for taps in (count, row) if isinstance(taps, int) and 0 < taps <= _UNROLLED_TAPS), 1)
    with k.loop(0, k.index(count // unrolled)) as step:
        yield from (step * unrolled + tap for tap in range(unrolled))
