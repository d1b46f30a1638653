"""Trees in a form in which a step down is one addition, whatever the split tests.

A row's values become *keys*: unsigned integers in the same order. Each *column* of keys comes from one feature, and
has NaN at one of its ends, so a split that passes NaN reads another column than one that does not. A node is

    the slot of its first child | its test | its column

in one 64-bit word. The test is the complement of the threshold's key, so adding a greater key carries into the slot,
which then is the second child's. Where that does not fit, a node is two words: the test, and the rest.

A column of categories has the highest key, and a mask with one bit for whichever of its 32 categories the value is.
The test is then a set of such bits, and carries if the mask leaves any. Column 0 has the key 0, which never carries:
a leaf reads it, is its own first child, and has its number for a test.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from fusile.ir.dims import Size, ceil_divide, static
from fusile.ir.dtypes import FLOAT64, Array, DType
from fusile.ir.shape import Shape
from fusile.ops.trees import Ensemble

IN_FLIGHT = 8  # walks; together they hide the latency of each step's two loads
CATEGORIES = 32  # in a column
LEAF_LANES = 8
LOW_HALF = (1 << 32) - 1
WORD = np.dtype(np.uint64)


def highest_key(dtype: DType) -> int:
    return (1 << 8 * dtype.itemsize) - 1


def keys_of(values: Array, nan: Array | int) -> Array:
    """Both zeros have one key. No number has 0, 1 or the highest."""
    middle = WORD.type(highest_key(values.dtype) // 2 + 1)
    magnitudes = np.abs(values).view(f"u{values.itemsize}").astype(WORD)
    return np.where(
        np.isnan(values), np.asarray(nan, WORD), np.where(values < 0, middle - magnitudes, middle + magnitudes)
    )


def field_shifts(dtype: DType, column_bits: int, words: int) -> tuple[int, int]:
    """Where a node's test and its child begin in their words."""
    return (column_bits, column_bits + 32) if words == 1 else (64 - 8 * dtype.itemsize, column_bits)


@dataclass(frozen=True, kw_only=True)
class PackedForest(Ensemble, name="packed_forest"):
    """The result has a leading axis: the trees are dealt out to `parts`. After `x`, the operands are:

    nodes          [slots, words], with the roots first
    depths         [trees, and empty ones to fill a group]: so many steps are taken before looking for a leaf
    features       [columns - 1], with those of the columns of categories last
    nan_keys       [columns - 1]
    categories     [columns of categories, 32]: keys
    leaves         [leaves, width], padded for vectors
    first_targets  [leaves]
    """

    trees: int
    steps: int  # about so many for a row
    scattered: bool  # whether a leaf may leave out some of the targets
    column_bits: int
    block_rows: int
    parts: Size

    @property
    def trees_per_part(self) -> Size:
        return ceil_divide(ceil_divide(self.trees, IN_FLIGHT), self.parts) * IN_FLIGHT

    def infer(self, x: Shape, *tables: Shape) -> Shape:
        return Shape(FLOAT64, [self.parts, x.dims[0], self.targets])

    def flops(self, result: Shape, x: Shape, *tables: Shape) -> Size:
        return x.dims[0] * self.steps

    def evaluate(self, x: Array, nodes: Array, depths: Array, *tables: Array) -> Array:
        *columns, leaves, firsts = tables
        share = static(self.trees_per_part)
        parts = (np.arange(self.trees)[part * share :][:share] for part in range(static(self.parts)))
        walks = ((len(roots), partial(self._find_leaves, roots, nodes, *columns)) for roots in parts)
        return np.stack([self._combined(x, *walk, leaves, firsts) for walk in walks])

    def _find_leaves(
        self, roots: Array, nodes: Array, features: Array, nan_keys: Array, categories: Array, x: Array
    ) -> Array:
        test_shift, child_shift = field_shifts(x.dtype, self.column_bits, nodes.shape[1])
        highest, ordered = highest_key(x.dtype), 1 + len(features) - len(categories)
        keys = np.hstack([np.zeros((len(x), 1), WORD), keys_of(x[:, features], nan_keys)])
        masks = np.full(keys.shape, highest, WORD)
        masks[:, ordered:] = ((keys[:, ordered:, None] == categories) << np.arange(CATEGORIES)).sum(-1)
        keys[:, ordered:] = highest
        rows, slots = np.arange(len(x))[:, None], np.tile(roots.astype(WORD), (len(x), 1))
        while True:
            tests, links = nodes[slots, 0] >> test_shift & highest, nodes[slots, -1]
            if not (columns := links & (1 << self.column_bits) - 1).any():
                return np.asarray(tests, np.int64)
            slots = (links >> child_shift) + (keys[rows, columns] > highest - (tests & masks[rows, columns]))
