"""Products on `CrossedSums`, and the balanced weights that they need."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fusile.ir.dtypes import FLOAT32, INT32, Array
from fusile.ir.shape import Shape
from fusile.targets.cpu.microkernels.microkernel import Microkernel
from fusile.targets.cpu.ops.packed import Blocked, Pack, PackedConvolution, PackedMatMul
from fusile.targets.cpu.ops.packed_quantized import PackedDequantizingMatMul

# A column has the first two of these numbers, and a row all three: the sum of its crossed elements' products, what it
# was divided by, and 1 or 0.
OWN_TERM, FACTOR, IS_CROSSED = NUMBERS = range(3)

_LEAST_SQUARE = 2.0**-80  # that a factor makes up for
_CHANCE_ZEROS = 1e-5  # a share, ten times that of float16 weights
_SMALL = 2.0**-6  # of a balanced weight. One in eighty is less, if they are normally distributed
_MOST_SMALL, _MOST_SMALL_IN_COLUMN = 0.35, 0.5  # shares, which leave room for the zeros of 4-bit weights


class Balanced(NamedTuple):
    """weights[..., p, c] = lines[..., p] * matrix[..., p, c] * columns[..., c]

    The factors are powers of two that leave each line and each column of `matrix` a root mean square near 1, or zero
    for one that is all zeros. Those of the lines have mixed signs, so that the results of a Relu lose their mean.
    """

    lines: Array
    matrix: Array
    columns: Array
    has_zeros: bool  # more than chance makes, so that some results ignore some activations

    def factors(self, micro: Microkernel) -> tuple[Array, Array]:
        """The last two operands of a crossed product."""
        crossed = self.lines.shape[-1] // micro.chain * micro.chain
        pair = (self.matrix[..., line : crossed : micro.chain, :] for line in (0, 1))
        terms = np.einsum("...pc,...pc->...c", *(each.astype(FLOAT32, copy=False) for each in pair))
        return self.lines, np.stack([terms, self.columns], -2)

    def scales(self, original: Array, group: int) -> Array:
        """Those that dequantize the levels to `matrix`."""
        factors = np.outer(np.maximum.reduceat(self.lines, range(0, len(self.lines), group)), self.columns)
        return np.asarray(np.divide(original, factors, out=np.zeros_like(factors), where=factors != 0))


def balanced(weights: Array, group: int = 0) -> Balanced | None:
    """None if they are sparse, since a result must not suffer from the rounding of activations that it ignores; or if
    they are whole numbers, whose sums may be counted on to be exact.

    The lines of a quantized `group` have one factor, which is positive, so that their scales can take it.
    """
    if all(np.array_equal(part, np.rint(part)) for part in (weights.flat[:64], weights)):
        return None
    live_lines, live_columns = map((live := weights != 0).any, (-1, -2))
    has_zeros = np.count_nonzero(live) < (1 - _CHANCE_ZEROS) * (live_lines.sum(-1) * live_columns.sum(-1)).sum()
    with np.errstate(all="ignore"):
        squares = np.square(weights)
        columns = _root_mean(squares.swapaxes(-1, -2), np.ones_like(live_lines, FLOAT32), live_lines)
        for _ in range(2):
            lines = _root_mean(squares, columns, live_columns, group)
            columns = _root_mean(squares.swapaxes(-1, -2), lines, live_lines)
        if not group:
            lines *= np.random.default_rng(0).choice(np.array([-1, 1], FLOAT32), lines.shape[-1])
        matrix = np.multiply(weights, 1 / columns[..., np.newaxis, :], out=squares)
        matrix *= 1 / lines[..., np.newaxis]
    large = (matrix > _SMALL).sum(-2, INT32) + (matrix < -_SMALL).sum(-2, INT32)
    small = (1 - large / np.maximum(live_lines.sum(-1, keepdims=True), 1))[live_columns]
    finite = np.isfinite(lines).all() and np.isfinite(columns).all()
    if not finite or small.mean() > _MOST_SMALL or small.max() > _MOST_SMALL_IN_COLUMN:
        return None
    greatest = abs(lines).max()  # which goes to the columns, so that no activation overflows
    return Balanced(lines / greatest * live_lines, matrix, columns * greatest * live_columns, bool(has_zeros))


def _root_mean(squares: Array, factors: Array, live: Array, group: int = 0) -> Array:
    """Along the last axis, with its `factors` taken out, and rounded to a power of two."""
    shares = factors**-2 / np.maximum(live.sum(-1, keepdims=True), 1).astype(FLOAT32)
    means = np.einsum("...ij,...j->...i", squares, shares)
    if group:
        groups = np.arange(len(means)) // group
        means = (np.bincount(groups, means) / np.bincount(groups))[groups]
    return np.asarray(2.0 ** np.rint(np.log2(np.maximum(means, _LEAST_SQUARE), dtype=float) / 2), FLOAT32)


@dataclass(frozen=True, kw_only=True)
class Crossed(Blocked):
    has_zeros: bool


@dataclass(frozen=True, kw_only=True)
class CrossedMatMul(PackedMatMul, Crossed, name="crossed_matmul"):
    """`op(a, panels, *factors)`, of `Balanced` weights."""

    def infer(self, a: Shape, panels: Shape, *factors: Shape) -> Shape:
        return super().infer(a, panels)

    def evaluate(self, a: Array, panels: Array, *factors: Array) -> Array:
        return super().evaluate(a, _restored(panels, *factors))


@dataclass(frozen=True, kw_only=True)
class CrossedConvolution(PackedConvolution, Crossed, name="crossed_convolution"):
    """Likewise, for each group."""

    def infer(self, x: Shape, panels: Shape, *factors: Shape) -> Shape:
        return super().infer(x, panels)

    def evaluate(self, x: Array, panels: Array, *factors: Array) -> Array:
        return super().evaluate(x, _restored(panels, *factors))


@dataclass(frozen=True, kw_only=True)
class CrossedDequantizingMatMul(PackedDequantizingMatMul, Crossed, name="crossed_dequantizing_matmul"):
    """`op(a, levels, scales[, zeros], *factors)`"""

    def evaluate(self, a: Array, *panels: Array) -> Array:
        *others, lines, by_column = panels
        return np.asarray(super().evaluate(a * lines, *others) * by_column[FACTOR])


def _restored(panels: Array, lines: Array, by_column: Array) -> Array:
    columns = Pack(panels.shape[-1]).evaluate(by_column[..., [FACTOR], :])
    return np.asarray(panels.astype(FLOAT32) * lines[..., np.newaxis, :, np.newaxis] * columns)
