"""Pools and convolutions with narrow groups: the channels are the lanes, and a few pixels are done at once."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from math import gcd

from fusile.ir.dims import Size, at_most, ceil_divide, product, static
from fusile.ir.dtypes import INT32
from fusile.ops.quantized_products import IntegerConvolution
from fusile.ops.reduce import neutral_element
from fusile.ops.window import Convolution, Pool, SumPool, Windowed
from fusile.targets.cpu.codegen.function import Variable
from fusile.targets.cpu.codegen.kernel import Kernel
from fusile.targets.cpu.codegen.tensor import Lanes, Tensor
from fusile.targets.cpu.codegen.value import Operand, Value
from fusile.targets.cpu.kernels.epilogue import Epilogue
from fusile.targets.cpu.kernels.pointwise import combine
from fusile.targets.cpu.kernels.registry import kernel
from fusile.targets.cpu.kernels.sums import in_blocks

Step = Callable[[Value, Value], Value]  # from a total and an element to the next total
StepAt = Callable[[Lanes, Sequence[Operand]], Step]  # for some channels and a place in the window
Row = tuple[Value, Lanes, Sequence[Value]]  # an image, some channels, and a place on all axes but the last

_PIXELS = (8, 7, 6, 5, 4)  # at once; there are registers for eight totals
_UNROLLED_TAPS = 7
_SUMMED_AT_ONCE = 128  # taps, or unrolled rows of them


@kernel(Pool)
def pool(k: Kernel, op: Pool, result: Epilogue, x: Tensor) -> None:
    def step_at(channels: Lanes, tap: Sequence[Operand]) -> Step:
        return lambda total, element: combine(op.combine, total, element)

    Slider(k, op, op.window, x, neutral_element(op.combine, x.dtype), [step_at]).write(result)


@kernel(Convolution)
def narrow_groups(k: Kernel, op: Convolution, result: Epilogue, x: Tensor, weights: Tensor) -> None:
    """Any other convolution has been packed by now."""
    narrow_slider(k, op, x, weights).write(result)


def narrow_slider(k: Kernel, op: Convolution, x: Tensor, weights: Tensor) -> "Slider":
    """A vector holds the filters of several groups, and a shuffle gives each one of its group's channels at a time."""
    members, filters = static(weights.dims[1]), static(weights.dims[0]) // op.groups

    def step_at(member: int, some: Lanes, tap: Sequence[Operand]) -> Step:
        weight, picks = weights[some, member, *tap], [lane // filters * members + member for lane in range(some.count)]
        return lambda total, element: element.shuffle(picks).multiply_add(weight, total)

    steps_at = [partial(step_at, member) for member in range(members)]
    return Slider(k, op, weights.dims[2:], x, 0, steps_at, filters=filters)


@kernel(IntegerConvolution)
def integer_depthwise(
    k: Kernel, op: IntegerConvolution, result: Epilogue, x: Tensor, weights: Tensor, zero: Tensor
) -> None:
    centre = zero[()].convert(INT32)

    def step_at(channels: Lanes, tap: Sequence[Operand]) -> Step:
        weight = weights[channels, 0, *tap].convert(INT32)
        return lambda total, element: element.multiply_add(weight, total)

    Slider(k, op, weights.dims[2:], x, 0, [step_at], lambda level: level.convert(INT32) - centre).write(result)


class Slider:
    """A group has a channel for each of `steps_at`, and so many `filters`."""

    def __init__(
        self,
        k: Kernel,
        op: Windowed,
        window: Sequence[Size],
        x: Tensor,
        neutral: float,
        steps_at: Sequence[StepAt],
        decode: Callable[[Value], Value] = lambda element: element,
        filters: int = 1,
    ) -> None:
        self.k, self.op, self.window, self.x, self.steps_at, self.filters = k, op, window, x, steps_at, filters
        self.decode, self.neutral = decode, decode(k.constant(0, x.dtype)).like(neutral)
        *self.lines, self.width = op.positions(x.dims[2:], window)
        self.pixels = _PIXELS[0]
        if isinstance(width := self.width, int):
            self.pixels = min(min(_PIXELS, key=lambda count: -width % count), max(width, 1))
        self.blocks = ceil_divide(self.width, self.pixels)

    def write(self, result: Epilogue) -> None:
        batch, channels, *_ = result.result.dims
        cost = channels * self.pixels * (len(self.steps_at) * product(self.window) // 4 + 1)
        with self.k.parallel([batch, *self.lines, self.blocks], cost) as (image, *line, block):
            self.write_block(result, image, line, block)

    def write_block(self, result: Epilogue, image: Value, line: list[Value], block: Value) -> None:
        k, channels = self.k, result.result.dims[1]
        lanes = min(k.isa.lanes(self.x.dtype), k.lanes_for(channels, self.x.dtype))
        if len(self.steps_at) * self.filters > 1:  # one mask could not serve both filters and channels
            lanes = max(gcd(static(channels), k.isa.lanes(self.x.dtype)), self.filters)
        first = block * self.pixels
        for some in k.vector_loop(channels, lanes):
            totals = [k.var(self.neutral.splat(lanes)) for _ in range(self.pixels)]
            terms = product(self.window) if isinstance(self.op, SumPool) else 0
            with in_blocks(k, totals, terms, _SUMMED_AT_ONCE) as count_step:
                self._accumulate(totals, image, some, line, first, count_step)
            for pixel, total in enumerate(totals):
                with ExitStack() as guard:
                    if not at_most((self.blocks - 1) * self.pixels + pixel + 1, self.width):
                        guard.enter_context(k.when(first + pixel < self.width))
                    result[image, some, *line, first + pixel] = total.value

    def _accumulate(
        self,
        totals: list[Variable],
        image: Value,
        channels: Lanes,
        line: list[Value],
        first: Value,
        count_step: Callable[[], None],
    ) -> None:
        k, op, taps = self.k, self.op, self.window[-1]
        with k.nest(self.window[:-1]) as outer:
            places = [
                at * op.strides[axis] + tap * op.dilations[axis] - op.pads[axis]
                for axis, (at, tap) in enumerate(zip(line, outer, strict=True))
            ]
            inside = k.index(self.x.dims[-1]) > 0
            for place, size in zip(places, self.x.dims[2:], strict=False):
                inside &= (place >= 0) & (place < size)
            with k.when(inside):
                members = len(self.steps_at)
                read = Lanes(channels.start // self.filters * members, channels.count // self.filters * members)
                row = image, read, places
                if isinstance(taps, int) and taps <= _UNROLLED_TAPS:
                    for step_at in self.steps_at:
                        steps = [step_at(channels, [*outer, tap]) for tap in range(taps)]
                        self._sweep(totals, row, first * op.strides[-1], steps, slack=0)
                    count_step()
                    return
                room = k.index(self.x.dims[-1] + op.pads[len(self.lines)]) - first * op.strides[-1]
                with k.loop(room.at_most(taps)) as tap:  # later taps lie in the padding
                    start, slack = first * op.strides[-1] + tap * op.dilations[-1], (taps - 1) * op.dilations[-1]
                    for step_at in self.steps_at:
                        self._sweep(totals, row, start, [step_at(channels, [*outer, tap])], slack)
                    count_step()

    def _load(self, row: Row, column: Value) -> Value:
        image, channels, places = row
        return self.decode(self.x[image, channels, *places, column]).splat(channels.count)

    def _sweep(self, totals: list[Variable], row: Row, start: Value, steps: list[Step], slack: Size) -> None:
        """Loads each element once for all the pixels and taps that use it. `start` may lie `slack` further right."""
        stride, dilation = self.op.strides[-1], self.op.dilations[-1]
        pad, size = self.op.pads[len(self.lines)], self.x.dims[-1]
        uses: dict[int, list[tuple[Variable, Step]]] = {}
        for pixel, total in enumerate(totals):
            for tap, step in enumerate(steps):
                uses.setdefault(pixel * stride + tap * dilation, []).append((total, step))
        for shift in sorted(uses):
            column = start + (shift - pad)
            furthest = (self.blocks - 1) * self.pixels * stride + slack + shift - pad
            if at_most(pad, shift) and at_most(furthest + 1, size):
                element = self._load(row, column)
            else:
                inside = (column >= 0) & (column < size)
                element = inside.select(self._load(row, inside.select(column, 0)), self.neutral)
            for total, step in uses[shift]:
                total.value = step(total.value, element)
