"""Choosing each product's algorithm, microkernel and blocks, from its sizes and the processor."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, prod
from typing import Any

import numpy as np

from fusile.ir.builtins import Literal
from fusile.ir.dims import at_most
from fusile.ir.dtypes import BFLOAT16, FLOAT32, INT8, INT16, INT32, UINT8, Array, DType
from fusile.ir.module import Instruction
from fusile.ops.quantized_products import DequantizingMatMul, IntegerConvolution, IntegerMatMul
from fusile.ops.window import Convolution
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.kernel import FMAS_PER_ELEMENT, TASK_ELEMENTS
from fusile.targets.cpu.microkernels.catalogue import block_microkernel, matrix_units_for, microkernels_for
from fusile.targets.cpu.microkernels.crossed import CrossedSums
from fusile.targets.cpu.microkernels.microkernel import Microkernel
from fusile.targets.cpu.microkernels.routines import NARROW_STREAMS
from fusile.targets.cpu.ops import integer_winograd, winograd
from fusile.targets.cpu.ops.winograd import TiledAxis
from fusile.targets.cpu.planning.costs import (
    Sizes,
    crossed_cost,
    direct_cost,
    matrix_unit_cost,
    winograd_cost,
    winograd_depth,
)

_OTHER_TILE = 1.05  # what the cost model must promise, before a plan leaves the tile for wide products
_TASKS_PER_THREAD = 4  # so that a slow thread's work can be taken over
_PIECE_SHARE = 1.5  # of the first-level cache: a piece of a panel may stream from the second, and long ones do best
_ROWS_SHARE = 0.56  # of the second-level cache, for a block's rows
_MOST_ROWS, _LEAST_ROWS = 384, 24  # in a block
_BLOCK_PANELS = 6
_CROSSED_ROWS, _CROSSED_PANELS, _CROSSED_DEPTH = (144, 72, 32), 4, 384  # the most in a block
_DEQUANTIZED_COLUMNS = 32  # at most; a single row holds the sums of several such panels in registers
_UNIT_ROWS_SHARE, _MOST_UNIT_ROWS = 0.4, 256  # the same, on a matrix unit
_WINOGRAD_SHARE = 0.5  # of the second-level cache, for the transformed tiles and their sums
_WINOGRAD_FILTERS = 32  # that are multiplied before their sums are transformed back
_WINOGRAD_LEAST_ROWS = 30  # tiles in a block, which share each weight that is fetched
_WINOGRAD_MOST_DEPTH = 1024  # that chunks may make, since it is not taken in pieces


@dataclass(frozen=True)
class Plan:
    microkernel: Microkernel
    rows: int  # in a task's block; for Winograd, tiles
    panels: int
    depth: int = 0  # of a piece
    winograd: tuple[int, ...] = ()  # the size of its tiles on each axis, if that algorithm is used
    tasks: int = 0  # the fewest that Winograd makes

    @property
    def attributes(self) -> dict[str, Any]:
        """Of a `Blocked` operator, or of a Winograd convolution."""
        micro = self.microkernel
        tiled = {"microkernel": micro.name, "tile": (micro.rows, micro.vectors)}
        if self.winograd:
            return tiled | {"sizes": self.winograd, "block_tiles": self.rows, "least_tasks": self.tasks}
        return tiled | {"block_rows": self.rows, "block_panels": self.panels, "block_depth": self.depth}


Planner = Callable[[Instruction, list[Plan]], Plan]


def likeliest(at: Instruction, plans: list[Plan]) -> Plan:
    return plans[0]


def plans_for(
    at: Instruction, isa: Isa, threads: int, narrow: DType | None = None, balance: Callable[[], object] | None = None
) -> list[Plan]:
    """For a matmul or a convolution that is not depthwise, whose operands may be rounded to `narrow`.

    The first is the best guess; tuning tries the others. It is crossed only if `balance` gives weights for that. Since
    that takes time, it is not asked unless such a plan would win.
    """
    sizes = Sizes.of(at)
    ranked = [*_direct_plans(at, sizes, isa, threads, narrow), *_winograd_plans(at, sizes, isa, threads)]
    least = min(cost for cost, _ in ranked)
    crossed = [pair for pair in _crossed_plans(at, sizes, isa, threads, narrow) if pair[0] * _OTHER_TILE < least]
    if crossed and balance and balance():
        ranked += crossed
    best, *others = (plan for _, plan in sorted(ranked, key=lambda pair: pair[0]))
    step = best.microkernel.rows
    nearby = [
        replace(best, rows=max(best.rows // step // 2, 1) * step),
        replace(best, rows=2 * best.rows),
        replace(best, depth=2 * best.depth, tasks=2 * best.tasks),
        replace(best, panels=max(best.panels // 2, 1)),
        replace(best, panels=2 * best.panels),
    ]
    return list(dict.fromkeys([best, *others, *nearby]))


def _best_tiles(
    offered: Sequence[Microkernel], columns: int, cost: Callable[[Microkernel], float]
) -> list[tuple[float, Microkernel]]:
    """The two cheapest, of those that leave no vector of a lone panel empty."""
    fitting = [micro for micro in offered if micro.columns - micro.lanes < max(columns, 1)]
    costs = [(cost(micro) * (_OTHER_TILE if rank else 1), micro) for rank, micro in enumerate(fitting)]
    return sorted(costs, key=lambda pair: pair[0])[:2]


def _direct_plans(
    at: Instruction, sizes: Sizes, isa: Isa, threads: int, narrow: DType | None
) -> Iterator[tuple[float, Plan]]:
    if isinstance(at.op, DequantizingMatMul):
        of_bytes = block_microkernel(isa) if at.op.block else None
        of_floats = (x for x in microkernels_for(isa, at.dtype, at.dtype) if x.columns <= _DEQUANTIZED_COLUMNS)
        micro = of_bytes or next(of_floats)
        yield direct_cost(sizes, micro, halved=False), _blocks(at, sizes, micro, threads)
        return
    integers = isinstance(at.op, IntegerMatMul | IntegerConvolution)
    pairs = narrow is not None and narrow == BFLOAT16
    for dtype in [UINT8 if integers else at.dtype, *[BFLOAT16] * (pairs and _has_whole_pairs(at))]:
        offered = microkernels_for(isa, dtype, at.dtype)
        for cost, micro in _best_tiles(offered, sizes.columns, lambda x: direct_cost(sizes, x, narrow is not None)):
            yield cost, _blocks(at, sizes, micro, threads)
    units = matrix_units_for(isa, UINT8 if integers else BFLOAT16, at.dtype)
    if units and sizes.depth and (_fits_bytes(at.inputs[1].op.evaluate()) if integers else pairs):
        for cost, micro in _best_tiles(units, sizes.columns, partial(matrix_unit_cost, sizes))[:1]:
            yield cost, _unit_blocks(sizes, micro, threads)


def _crossed_plans(
    at: Instruction, sizes: Sizes, isa: Isa, threads: int, narrow: DType | None
) -> Iterator[tuple[float, Plan]]:
    one_matrix = isinstance(at.op, Convolution) or at.inputs[1].shape.rank == 2
    if not isa.has_own_adders or at.dtype != FLOAT32 or not one_matrix:
        return
    [micro] = CrossedSums.tiles(isa, FLOAT32)
    panels, wanted = ceil(sizes.columns / micro.columns), _TASKS_PER_THREAD * threads
    for rows in _CROSSED_ROWS:
        down = max(sizes.batch * ceil(sizes.rows / rows), 1)
        width = min(max(panels // ceil(wanted / down), 1), _CROSSED_PANELS) if threads > 1 else _CROSSED_PANELS
        plan = Plan(micro, rows, _in_streams(width) if isinstance(at.op, DequantizingMatMul) else width, _CROSSED_DEPTH)
        yield crossed_cost(sizes, micro, narrow is not None, rows, max(threads / down, 1)), plan


def _fits_bytes(weights: Array) -> bool:
    return bool(np.iinfo(INT8).min <= weights.min(initial=0) and weights.max(initial=0) <= np.iinfo(INT8).max)


def _has_whole_pairs(at: Instruction) -> bool:
    """A word cannot hold channels of two pixels, unless those happen to be neighbours in memory."""
    return not isinstance(at.op, Convolution) or at.inputs[1].dims[1] % 2 == 0


def _blocks(at: Instruction, sizes: Sizes, micro: Microkernel, threads: int) -> Plan:
    isa, item, panels = micro.isa, micro.sums.itemsize, ceil(sizes.columns / micro.columns)
    lines = max(int(isa.first_cache * _PIECE_SHARE) // (micro.columns * item) // 8 * 8, 8)
    row_words = min(lines, ceil(sizes.depth / micro.per_word)) + _BLOCK_PANELS * micro.columns  # and its sums
    rows = max(min(int(isa.second_cache * _ROWS_SHARE) // (row_words * item), _MOST_ROWS) // micro.rows, 1) * micro.rows
    width, depth = _BLOCK_PANELS, lines * micro.per_word
    wanted = _TASKS_PER_THREAD * threads if threads > 1 and not _is_one_task(at, sizes) else 1
    while sizes.batch * ceil(sizes.rows / rows) * ceil(panels / width) < wanted and (width > 1 or rows > _LEAST_ROWS):
        if width > 1 and (sizes.rows <= sizes.columns or rows <= _LEAST_ROWS):
            width = ceil(width / 2)
        else:
            rows = ceil(rows / micro.rows / 2) * micro.rows
    if isinstance(at.op, DequantizingMatMul) and not at.op.block:
        return Plan(micro, rows, _in_streams(width), depth)
    fair = (fewer for fewer in range(width, width // 2, -1) if ceil(panels / fewer) % min(threads, wanted) == 0)
    return Plan(micro, rows, next(fair, width), depth)


def _in_streams(panels: int) -> int:
    """A single row would do the missing ones' work anyway."""
    return ceil(panels / NARROW_STREAMS) * NARROW_STREAMS


def _is_one_task(at: Instruction, sizes: Sizes) -> bool:
    """Whether one thread would take all blocks, however small they are."""
    return at_most(at.shape.elements * sizes.depth, TASK_ELEMENTS * FMAS_PER_ELEMENT)


def _unit_blocks(sizes: Sizes, micro: Microkernel, threads: int) -> Plan:
    """Each task copies its rows and reads its panels, so the larger operand is the one that the threads divide."""
    row_bytes, panels = sizes.depth * micro.dtype.itemsize, ceil(sizes.columns / micro.columns)
    fitting = min(int(micro.isa.second_cache * _UNIT_ROWS_SHARE) // row_bytes, _MOST_UNIT_ROWS)
    strips, height = ceil(sizes.rows / micro.rows), max(fitting // micro.rows, 1)
    if sizes.batch >= threads:
        return Plan(micro, height * micro.rows, panels)
    if sizes.rows > sizes.columns and strips >= threads:
        return Plan(micro, min(height, ceil(strips / threads / _TASKS_PER_THREAD)) * micro.rows, panels)
    return Plan(micro, height * micro.rows, ceil(panels / threads))


def _winograd_plans(at: Instruction, sizes: Sizes, isa: Isa, threads: int) -> Iterator[tuple[float, Plan]]:
    if not isinstance(op := at.op, Convolution) or not isinstance(at.inputs[1].op, Literal):
        return
    weights = at.inputs[1].op.data
    window = weights.shape[2:]
    long = [axis for axis, taps in enumerate(window) if taps > 1 and op.strides[axis] == 1]
    transformed = sorted(long, key=lambda axis: window[axis] > 2)[-2:]
    if not transformed or not weights.size:
        return
    plain = window == (3, 3) and len(transformed) == 2 and op.groups == 1
    offered, tile_sizes = _winograd_means(at, weights, isa, plain)
    for size in tile_sizes:
        axes = winograd.tiled_axes(op, window, [size if axis in transformed else 1 for axis in range(len(window))])
        if winograd_depth(sizes, axes) <= max(_WINOGRAD_MOST_DEPTH, weights.shape[1]):
            for cost, micro in _best_tiles(offered, sizes.columns, partial(winograd_cost, sizes, axes))[:1]:
                yield cost, _winograd_blocks(sizes, micro, axes, threads)


def _winograd_means(
    at: Instruction, weights: Array, isa: Isa, plain: bool
) -> tuple[Sequence[Microkernel], Sequence[int]]:
    """The microkernels, and the sizes of tiles."""
    if not isinstance(at.op, IntegerConvolution):
        fits = at.dtype == FLOAT32 and np.isfinite(weights).all()
        return microkernels_for(isa, FLOAT32, FLOAT32), winograd.SIZES if fits else ()
    # A true dot product of bytes leaves little to gain, unless there are units to spare for the transforms.
    gains = isa.is_x86 and (microkernels_for(isa, UINT8, INT32)[0].saturates or isa.has_own_adders)
    fits = plain and gains and weights.shape[1] % (isa.vector_bytes // 2) == 0  # a vector of bytes has no masked load
    exact = fits and integer_winograd.is_exact_for(weights)
    return microkernels_for(isa, INT16, INT32), (integer_winograd.SIZE,) if exact else ()


def _winograd_blocks(sizes: Sizes, micro: Microkernel, axes: Sequence[TiledAxis], threads: int) -> Plan:
    panels = min(max(_WINOGRAD_FILTERS // micro.columns, 1), ceil(sizes.columns / micro.columns))
    while ceil(sizes.columns / micro.columns) % panels:  # a set that is not full would be multiplied all the same
        panels -= 1
    row_words = prod(axis.span for axis in axes) * (
        winograd_depth(sizes, axes) // micro.per_word + panels * micro.columns
    )
    fitting = int(micro.isa.second_cache * _WINOGRAD_SHARE) // (row_words * micro.sums.itemsize)
    rows = max(fitting // micro.rows, ceil(_WINOGRAD_LEAST_ROWS / micro.rows)) * micro.rows
    return Plan(micro, rows, panels, winograd=tuple(axis.size for axis in axes), tasks=threads)
