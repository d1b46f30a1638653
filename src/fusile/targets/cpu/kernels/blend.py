"""The kernel that blends pixels, with their channels in the lanes."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fusile.ir.dims import Size, ceil_divide, minimum, product
from fusile.ir.dtypes import INT64, UINT8, DType
from fusile.ops.blend import Blend
from fusile.targets.cpu.codegen.kernel import CACHE_LINE, Kernel
from fusile.targets.cpu.codegen.tensor import Lanes, Tensor
from fusile.targets.cpu.codegen.value import Operand, Value
from fusile.targets.cpu.kernels.registry import kernel

_UNROLLED_TAPS = 16  # on all axes together
_CHANNELS_OF_A_TASK = 4096
_BYTES_AHEAD = 512


class _Tap(NamedTuple):
    place: Value  # on its axis, even if the tap is not
    inside: Value
    weight: Value


Taps = Callable[[], Iterator[_Tap]]


def channel_lanes(k: Kernel, channels: Size, dtype: DType) -> int:
    """All of a few channels; or else four registers of them, so that four sums are under way at a time."""
    most = 4 * k.isa.lanes(dtype)
    return min(most, 1 << max(channels - 1, 0).bit_length()) if isinstance(channels, int) else most // 2


@kernel(Blend)
def blend(k: Kernel, op: Blend, result: Tensor, images: Tensor, *tables: Tensor) -> None:
    *points, channels = result.dims
    axes = list(zip(tables[::2], tables[1::2], images.dims[1:-1], strict=True))
    lanes, taps = channel_lanes(k, channels, result.dtype), product(table.dims[0] for table in tables[::2])
    unrolled = isinstance(taps, int) and taps <= _UNROLLED_TAPS
    pieces, cost = ceil_divide(channels, _CHANNELS_OF_A_TASK), minimum(channels, _CHANNELS_OF_A_TASK) * taps

    def blended(pixels: Tensor, each_axis: Sequence[Taps], at: Lanes) -> Value:
        if not each_axis:
            if not unrolled:  # each tap is a stream, and the processor follows only so many by itself
                for line in range(0, lanes * images.dtype.itemsize, CACHE_LINE):
                    ((pixels.pointer + at.start).cast(UINT8) + (_BYTES_AHEAD + line)).prefetch()
            return pixels[[at]].convert(result.dtype)
        total = k.var(k.constant(0, result.dtype).splat(lanes))
        for tap in each_axis[0]():
            term = tap.inside.select(blended(pixels.at(tap.place), each_axis[1:], at), 0)
            total.value = term.multiply_add(tap.weight, total.value)
        return total.value

    # Neighbouring points share pixels, so a thread takes them in turn for one piece of the channels.
    with k.parallel([points[0], pieces, *points[1:]], cost) as (image, piece, *point):
        each_axis = [_taps_at(k, [image, *point], *axis, unrolled=unrolled) for axis in axes]
        first = piece * _CHANNELS_OF_A_TASK
        span = (0, channels) if pieces == 1 else (first, (first + _CHANNELS_OF_A_TASK).at_most(channels))
        for at in k.vector_loop(channels, lanes, *span):
            result[image, *point, at] = blended(images.at(image), each_axis, at)


def _taps_at(k: Kernel, point: Sequence[Value], indices: Tensor, weights: Tensor, size: Size, unrolled: bool) -> Taps:
    """Those that are unrolled are loaded here, once for all channels."""

    def load(tap: Operand) -> _Tap:
        index = indices[tap, *point].convert(INT64)
        inside = (index >= 0) & (index < size)
        return _Tap(inside.select(index, 0), inside, weights[tap, *point])

    def loop() -> Iterator[_Tap]:
        with k.loop(indices.dims[0]) as tap:
            yield load(tap)

    count = indices.dims[0]
    return [load(tap) for tap in range(count)].__iter__ if unrolled and isinstance(count, int) else loop
