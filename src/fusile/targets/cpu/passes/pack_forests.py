"""Laying constant trees out for their kernel, and planning the walk. `ops/packed_forest.py` describes the form."""

from typing import NamedTuple

import numpy as np

from fusile.ir.builtins import Literal
from fusile.ir.dims import Size, ceil_divide, maximum, minimum
from fusile.ir.dtypes import INT32, INT64, Array
from fusile.ir.module import Instruction, Module
from fusile.ops.trees import REDUCTIONS, Forest, Trees
from fusile.ops.views import Reshape
from fusile.passes.rewriting import rewrite, rule
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.ops.packed_forest import (
    CATEGORIES,
    IN_FLIGHT,
    LEAF_LANES,
    WORD,
    PackedForest,
    field_shifts,
    highest_key,
    keys_of,
)

_NO_KEY = 1  # below that of any number, and above that of a NaN which passes
_TASK_STEPS = 4096  # fewer are not worth another thread
_TASKS_PER_THREAD = 4
_MOST_BLOCK_ROWS = 512


class _Nodes(NamedTuple):
    """Splits on columns of keys. A test that carries leads to the second child."""

    tests: Array
    columns: Array
    children: Array


class _Columns(NamedTuple):
    features: Array
    nan_keys: Array
    categories: Array


def pack_forests(module: Module, isa: Isa, threads: int = 1) -> None:
    @rule(Forest)
    def pack(at: Instruction) -> Instruction | None:
        op, (x, *tables) = at.op, at.inputs
        assert isinstance(op, Forest)
        if not all(isinstance(table.op, Literal) for table in tables):
            return None
        trees = Trees(*(table.op.evaluate() for table in tables))
        trees.check(op.features, op.targets)
        return Reshape(at.dims)(REDUCTIONS[op.combine]((0,))(_packed(op, x, trees, isa, threads)))

    rewrite(module, [pack])


def _packed(op: Forest, x: Instruction, trees: Trees, isa: Isa, threads: int) -> Instruction:
    nodes, columns = _on_keys(trees)
    leaves, firsts = _padded_leaves(trees, op.neutral)
    roots = np.pad(trees.roots, (0, -len(trees.roots) % IN_FLIGHT), constant_values=~len(trees.leaves))
    depths = _blind_steps(trees._replace(roots=roots, children=nodes.children))
    slots = np.concatenate([roots, nodes.children.ravel()])
    count = 1 + len(columns.features)
    # A byte or two are cut off a word for free.
    fitting = (bits for bits in (8, 16, count.bit_length()) if count <= 1 << bits and len(slots) << bits <= 1 << 32)
    column_bits = next(fitting, 32) if x.dtype.itemsize == 4 else 32
    words = _words(nodes, slots, x, column_bits)
    steps = int(depths.sum()) + 2 * len(trees.roots)
    row_bytes = 8 * (count * (2 if len(columns.categories) else 1) + op.targets)
    block = _block_rows(isa, row_bytes, words.nbytes + leaves.nbytes)
    packed = PackedForest(
        **op.attributes,
        trees=len(trees.roots),
        steps=steps,
        scattered=trees.leaves.shape[1] < op.targets,
        column_bits=column_bits,
        block_rows=block,
        parts=_parts(x.dims[0], block, steps, min(len(roots) // IN_FLIGHT, steps // count), threads),
    )
    return packed(x, *(Literal(table)() for table in (words, depths, *columns, leaves, firsts)))


def _on_keys(trees: Trees) -> tuple[_Nodes, _Columns]:
    highest = WORD.type(highest_key(trees.thresholds.dtype))
    ordered = np.bincount(trees.owners, minlength=len(trees.features)) == 0
    kinds, places = np.unique((2 * trees.features + trees.passes_nan)[ordered], return_inverse=True)
    nodes = _Nodes(highest - keys_of(trees.thresholds, _NO_KEY), np.zeros_like(trees.features), trees.children)
    nodes.columns[ordered] = 1 + places
    nodes, features, categories = _with_sets(trees, nodes, first_column=1 + len(kinds))
    passes_nan = np.pad(kinds % 2 == 1, (0, len(features)))
    features = np.concatenate([kinds // 2, features])
    return nodes, _Columns(features, np.where(passes_nan, WORD.type(0), highest), categories)


def _with_sets(trees: Trees, nodes: _Nodes, first_column: int) -> tuple[_Nodes, Array, Array]:
    """A set whose members lie in several columns becomes a chain of splits. Also gives those columns."""
    highest = highest_key(trees.members.dtype)
    with_nan = np.unique(trees.owners[trees.passes_nan[trees.owners]])
    owners = np.concatenate([trees.owners, with_nan])
    keys = np.concatenate([keys_of(trees.members, _NO_KEY), np.full(len(with_nan), highest, WORD)])
    known, kinds = np.unique(np.stack([trees.features[owners].astype(WORD), keys], 1), axis=0, return_inverse=True)
    bits = (np.arange(len(known)) - known[:, 0].searchsorted(known[:, 0])) % CATEGORIES
    columns = np.cumsum(bits == 0) - 1
    categories = np.full((np.count_nonzero(bits == 0), CATEGORIES), _NO_KEY, WORD)
    categories[columns, bits] = known[:, 1]

    links, places = np.unique(np.stack([owners, columns[kinds]], 1), axis=0, return_inverse=True)
    masks, splits = np.zeros(len(links), WORD), links[:, 0]
    np.bitwise_or.at(masks, places, (1 << bits[kinds]).astype(WORD))
    added = np.diff(splits, prepend=-1) == 0
    numbers = np.where(added, len(nodes.tests) + np.cumsum(added) - 1, splits)
    failed = np.where(np.roll(added, -1), np.roll(numbers, -1), trees.children[splits, 1])
    grown = _Nodes(*(np.concatenate([table, table[splits[added]]]) for table in nodes))
    grown.tests[numbers], grown.columns[numbers] = masks, first_column + links[:, 1]
    grown.children[numbers] = np.stack([failed, trees.children[splits, 0]], 1)
    return grown, known[bits == 0, 0].astype(INT64), categories


def _words(nodes: _Nodes, slots: Array, x: Instruction, column_bits: int) -> Array:
    """`slots` holds the node of each."""
    is_split, first_pair = slots >= 0, len(slots) - nodes.children.size
    splits = slots[is_split]
    tests, columns, children = (~slots).astype(WORD), np.zeros(len(slots), WORD), np.arange(len(slots), dtype=WORD)
    tests[is_split], columns[is_split] = nodes.tests[splits], nodes.columns[splits]
    children[is_split] = first_pair + 2 * splits
    words = 2 if column_bits == 32 else 1
    test_shift, child_shift = field_shifts(x.dtype, column_bits, words)
    tests <<= WORD.type(test_shift)
    links = children << WORD.type(child_shift) | columns
    return np.stack([tests, links] if words == 2 else [tests | links], 1)


def _padded_leaves(trees: Trees, neutral: float) -> tuple[Array, Array]:
    """With one more, which changes no result."""
    width = trees.leaves.shape[1]
    spare = -width % min(1 << (width - 1).bit_length(), LEAF_LANES)
    leaves = np.pad(trees.leaves, [(0, 1), (0, spare)], constant_values=neutral)
    return leaves, np.pad(trees.first_targets, (0, 1)).astype(INT32)


def _blind_steps(trees: Trees) -> Array:
    """A balanced tree is walked to its full depth, without a branch. Another is left once all walks are in leaves."""
    most, likely = np.zeros((2, len(trees.children) + 1))  # the last stands for the leaves
    for level in reversed(trees.levels()):
        below = np.maximum(trees.children[level], -1)
        most[level], likely[level] = 1 + most[below].max(1), 1 + likely[below].mean(1)
    return np.where(most <= 1.5 * likely + 1, most, np.ceil(likely))[np.maximum(trees.roots, -1)].astype(INT32)


def _block_rows(isa: Isa, row_bytes: int, forest_bytes: int) -> int:
    """Each tree is fetched once for a block. The further away the trees are, the larger it should be."""
    room = isa.first_cache * 2 // 3 if forest_bytes <= 2 * isa.second_cache else isa.second_cache // 4
    return min(1 << max(room // row_bytes, 2 * IN_FLIGHT).bit_length() - 1, _MOST_BLOCK_ROWS)


def _parts(rows: Size, block: int, steps: int, most: int, threads: int) -> Size:
    """With few blocks of rows, the threads share the trees. Each part makes the keys anew."""
    if threads == 1:
        return 1
    wanted = _TASKS_PER_THREAD * threads // maximum(ceil_divide(rows, block), 1)
    return maximum(1, minimum(wanted, rows * steps // _TASK_STEPS, most))
