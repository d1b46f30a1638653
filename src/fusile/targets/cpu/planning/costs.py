"""The cost model. Its unit is the time of one multiply-add, in one lane of a microkernel.

Arithmetic and the fetching of weights overlap, but least when they take equally long: hence `hypot`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, hypot, prod

from fusile.ir.dims import Expr, Size, product, typical
from fusile.ir.dtypes import BFLOAT16, INT32
from fusile.ir.module import Instruction
from fusile.ops.window import Convolution
from fusile.targets.cpu.microkernels.microkernel import Microkernel
from fusile.targets.cpu.ops.winograd import TiledAxis

_FETCH = 16  # of a word of weights from memory, with vectors of up to 32 bytes
_TRANSFORM = 24  # of one element of a Winograd tile
_ROUND = 4  # of one element of an operand, to bfloat16
_BALANCE, _BALANCE_ROW = 10, 400  # of one element of a row for a crossed product, and of the row besides
_CORRECT = 3  # of one of its sums
_REFETCH = 2  # of a word of its weights, for another block of rows
_MOVE = 4  # of a word on its way to a matrix unit, or from it
_CONFIGURE = 12_000  # of a matrix unit, and of waiting for its first and last steps


@dataclass(frozen=True)
class Sizes:
    """Of a product, with an open batch taken as one: that is where a poor plan costs most."""

    batch: int
    rows: int
    exact_columns: Size
    depth: int
    image: tuple[int, ...] = ()  # of a convolution's result
    taps: int = 1

    @staticmethod
    def of(at: Instruction) -> "Sizes":
        dims = [
            1 if axis == 0 and isinstance(dim, Expr) and at.shape.rank > 2 else typical(dim)
            for axis, dim in enumerate(at.dims)
        ]
        right = at.inputs[1].dims
        if isinstance(at.op, Convolution):
            depth, taps = typical(product(right[1:])), max(typical(product(right[2:])), 1)
            return Sizes(at.op.groups, dims[0] * prod(dims[2:]), at.dims[1] // at.op.groups, depth, (*dims[2:],), taps)
        stacked, shared = prod(dims[:-2]), product(right[:-2]) == 1
        return Sizes(1 if shared else stacked, dims[-2] * (stacked if shared else 1), at.dims[-1], typical(right[-2]))

    @property
    def columns(self) -> int:
        return typical(self.exact_columns)


def direct_cost(sizes: Sizes, micro: Microkernel, halved: bool) -> float:
    """With `halved`, float32 weights are stored in 16 bits."""
    edge = micro.edge(sizes.columns) if isinstance(sizes.exact_columns, int) else 0
    fetch = _fetch(micro) / (2 if halved and micro.per_word == 1 else 1)
    line = hypot(micro.cost(sizes.columns, edge) * sizes.rows, fetch * _padded(sizes.columns, micro))
    return ceil(sizes.depth / micro.per_word) * line + _rounding(sizes, micro)


def crossed_cost(sizes: Sizes, micro: Microkernel, halved: bool, block_rows: int, copies: float) -> float:
    """So many `copies` are made of each block of rows, by the threads that share it."""
    refetched = (ceil(sizes.rows / block_rows) - 1) * sizes.depth * _REFETCH
    own = sizes.rows * (copies * (_BALANCE * sizes.depth + _BALANCE_ROW) + _CORRECT * sizes.columns)
    return direct_cost(sizes, micro, halved) + refetched * sizes.columns + own


def matrix_unit_cost(sizes: Sizes, micro: Microkernel) -> float:
    rows, lines = (ceil(size / micro.lines) * micro.lines for size in (sizes.rows, sizes.depth / micro.per_word))
    columns = _padded(sizes.columns, micro)
    line = hypot(micro.pace * rows * (columns + micro.lanes * (micro.vectors == 1)), _fetch(micro) * columns)
    return lines * line + _MOVE * sizes.rows * (lines + columns) + _CONFIGURE + _rounding(sizes, micro)


def _fetch(micro: Microkernel) -> float:
    """Wider vectors make the arithmetic faster, but not memory."""
    return _FETCH * max(micro.isa.vector_bytes // 32, 1)


def _rounding(sizes: Sizes, micro: Microkernel) -> float:
    return _ROUND * sizes.rows * sizes.depth / sizes.taps if micro.dtype == BFLOAT16 else 0


def winograd_cost(sizes: Sizes, axes: Sequence[TiledAxis], micro: Microkernel) -> float:
    across = prod(typical(axis.tiles(length)) for axis, length in zip(axes, sizes.image, strict=True))
    tiles, lines = sizes.rows // max(prod(sizes.image), 1) * across, winograd_depth(sizes, axes) // micro.per_word
    line = hypot(micro.cost(sizes.columns) * tiles, _fetch(micro) * _padded(sizes.columns, micro))
    vectors = ceil(lines / micro.lanes) + ceil(sizes.columns / micro.lanes)
    transform = _TRANSFORM / 2 if micro.sums == INT32 and micro.isa.has_own_adders else _TRANSFORM
    return prod(axis.span for axis in axes) * (lines * line + tiles * vectors * micro.lanes * transform)


def winograd_depth(sizes: Sizes, axes: Sequence[TiledAxis]) -> int:
    return sizes.depth // sizes.taps * prod(axis.chunks for axis in axes)


def _padded(columns: int, micro: Microkernel) -> int:
    return ceil(columns / micro.columns) * micro.columns
