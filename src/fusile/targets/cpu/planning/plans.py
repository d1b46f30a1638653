"""Choosing each product's algorithm and blocks, from its sizes and the processor's caches."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil
from typing import Any

import numpy as np

from fusile.ir.builtins import Literal
from fusile.ir.dims import Expr, product, typical
from fusile.ir.dtypes import FLOAT32
from fusile.ir.module import Instruction
from fusile.ops.quantized_products import DequantizingMatMul, IntegerConvolution, IntegerMatMul
from fusile.ops.window import Convolution
from fusile.targets.cpu.codegen.dots import WORD, Dot
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.microkernels.tile import NARROW_STREAMS, tile_for
from fusile.targets.cpu.ops import integer_winograd, winograd

# The cost model's unit is the time of one multiply-add in the register tile.
_FETCH = 16  # of a weight from memory
_TRANSFORM = 24  # of one element of a Winograd tile
_BYTE_WORD = 1.7  # four bytes times four, without a dot product
_HALF_WORD = 1.1  # two int16 times two
_TASKS_PER_THREAD = 4  # so that a slow thread's work can be taken over

_PIECE_SHARE = 1.5  # of the first-level cache: a piece of a panel may stream from the second, and long ones do best
_ROWS_SHARE = 0.56  # of the second-level cache, for a block's rows
_MOST_TILES = 64
_BLOCK_PANELS = 6
_WINOGRAD_SHARE = 0.5  # of the second-level cache, for the transformed tiles and their sums
_WINOGRAD_FILTERS = 32  # that are multiplied before their sums are transformed back
_WINOGRAD_LEAST_TILES = 5  # register tiles in a block, which share each weight that is fetched


@dataclass(frozen=True)
class Plan:
    rows: int  # in a task's block; for Winograd, tiles
    panels: int
    depth: int = 0  # of a piece
    winograd: int = 0  # the size of its tiles, if that algorithm is used
    tasks: int = 0  # the fewest that Winograd makes

    @property
    def blocks(self) -> dict[str, Any]:
        """As the attributes of a `Blocked` operator."""
        return {"block_rows": self.rows, "block_panels": self.panels, "block_depth": self.depth}


Planner = Callable[[Instruction, list[Plan]], Plan]


def likeliest(at: Instruction, plans: list[Plan]) -> Plan:
    return plans[0]


@dataclass(frozen=True)
class _Sizes:
    """Of a product, with an open batch taken as one: that is where a poor plan costs most."""

    batch: int
    rows: int
    columns: int
    depth: int

    @staticmethod
    def of(at: Instruction) -> "_Sizes":
        dims = [
            1 if axis == 0 and isinstance(dim, Expr) and at.shape.rank > 2 else typical(dim)
            for axis, dim in enumerate(at.dims)
        ]
        right = at.inputs[1].dims
        if isinstance(at.op, Convolution):
            pixels = typical(product(dims[2:]))
            return _Sizes(at.op.groups, dims[0] * pixels, dims[1] // at.op.groups, typical(product(right[1:])))
        stacked = typical(product(dims[:-2]))
        shared = product(right[:-2]) == 1
        return _Sizes(1 if shared else stacked, dims[-2] * (stacked if shared else 1), dims[-1], typical(right[-2]))


def plans_for(at: Instruction, isa: Isa, threads: int) -> list[Plan]:
    """For a matmul or a convolution that is not depthwise. The first is the best guess; tuning tries the others."""
    sizes = _Sizes.of(at)
    words, pace = sizes, 1.0
    if isinstance(at.op, IntegerMatMul | IntegerConvolution):
        words, pace = replace(sizes, depth=ceil(sizes.depth / WORD)), _BYTE_WORD
    ranked = [(words.depth * sizes.columns * max(pace * sizes.rows, _FETCH), _blocks(at, words, isa, threads))]
    ranked += [_winograd(at, sizes, size, isa, threads) for size in _winograd_sizes(at, isa)]
    best, *others = (plan for _, plan in sorted(ranked, key=lambda pair: pair[0]))
    step = tile_for(isa, at.dtype).rows
    half = max(best.rows // step // 2, 1) * step
    nearby = [
        replace(best, rows=half),
        replace(best, rows=2 * best.rows),
        replace(best, depth=2 * best.depth, tasks=2 * best.tasks),
    ]
    nearby += [replace(best, panels=max(best.panels // 2, 1)), replace(best, panels=2 * best.panels)]
    return list(dict.fromkeys([best, *others, *nearby]))


def _blocks(at: Instruction, sizes: _Sizes, isa: Isa, threads: int) -> Plan:
    tile, item = tile_for(isa, at.dtype), at.dtype.itemsize
    line, panels = tile.columns * item, ceil(sizes.columns / tile.columns)
    depth = max(int(isa.first_cache * _PIECE_SHARE) // line // 8 * 8, 8)
    row_bytes = (min(depth, sizes.depth) + _BLOCK_PANELS * tile.columns) * item  # of the left matrix and of the sums
    rows = max(min(int(isa.second_cache * _ROWS_SHARE) // row_bytes // tile.rows, _MOST_TILES), 1) * tile.rows
    width = _BLOCK_PANELS
    wanted = _TASKS_PER_THREAD * threads if threads > 1 else 1
    while sizes.batch * ceil(sizes.rows / rows) * ceil(panels / width) < wanted and (width > 1 or rows > 4 * tile.rows):
        if width > 1 and (sizes.rows <= sizes.columns or rows <= 4 * tile.rows):
            width = ceil(width / 2)
        else:
            rows = ceil(rows / tile.rows / 2) * tile.rows
    if isinstance(at.op, DequantizingMatMul):  # a single row would do the work of the missing ones anyway
        return Plan(rows, ceil(width / NARROW_STREAMS) * NARROW_STREAMS, depth)
    fair = (fewer for fewer in range(width, width // 2, -1) if ceil(panels / fewer) % threads == 0)
    return Plan(rows, next(fair, width), depth)


def _winograd_sizes(at: Instruction, isa: Isa) -> tuple[int, ...]:
    match at.op, at.inputs[1].op:
        case Convolution(strides=(1, 1), dilations=(1, 1), groups=1), Literal(weights):
            if weights.shape[2:] != winograd.WINDOW or not weights.size:
                return ()
            if not isinstance(at.op, IntegerConvolution):
                return winograd.SIZES if at.dtype == FLOAT32 and np.isfinite(weights).all() else ()
            # A true dot product of bytes leaves little to gain, and a vector of bytes has no masked load.
            fits = Dot.of(isa) is Dot.PAIRS and weights.shape[1] % (isa.vector_bytes // 2) == 0
            return (integer_winograd.SIZE,) if fits and integer_winograd.is_exact_for(weights) else ()
    return ()


def _winograd(at: Instruction, sizes: _Sizes, size: int, isa: Isa, threads: int) -> tuple[float, Plan]:
    tile, places, channels = tile_for(isa, at.dtype), (size + 2) ** 2, sizes.depth // 9
    pace = 1.0
    if isinstance(at.op, IntegerConvolution):
        channels, pace = channels // 2, _HALF_WORD
    height, width = map(typical, at.dims[2:])
    tiles = sizes.rows // max(height * width, 1) * ceil(height / size) * ceil(width / size)
    cost = places * (
        channels * sizes.columns * max(pace * tiles, _FETCH) + tiles * (channels + sizes.columns) * _TRANSFORM
    )
    panels = min(max(_WINOGRAD_FILTERS // tile.columns, 1), ceil(sizes.columns / tile.columns))
    row_bytes = places * (channels + panels * tile.columns) * at.dtype.itemsize
    tiles_in_block = max(int(isa.second_cache * _WINOGRAD_SHARE) // row_bytes // tile.rows, _WINOGRAD_LEAST_TILES)
    return cost, Plan(tiles_in_block * tile.rows, panels, winograd=size, tasks=threads)
