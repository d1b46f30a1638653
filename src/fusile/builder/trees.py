"""Decision trees as libraries describe them, with any comparison and scattered leaves, in the form of `Forest`."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from fusile.builder.value import Value, apply, constant, where
from fusile.errors import FusileError
from fusile.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, Array, DType
from fusile.ops.trees import REDUCTIONS, Forest, Trees


class Relation(IntEnum):
    AT_MOST = 0
    BELOW = 1
    AT_LEAST = 2
    ABOVE = 3
    EQUAL = 4
    UNEQUAL = 5
    MEMBER = 6


@dataclass(frozen=True)
class Splits:
    """The fields are as in `Trees`. A NaN is unequal to anything, whatever `passes_nan` says."""

    relations: Array
    features: Array
    thresholds: Array
    passes_nan: Array
    children: Array
    owners: Array = field(default_factory=lambda: np.empty(0, INT64))
    members: Array = field(default_factory=lambda: np.empty(0))


class Votes(NamedTuple):
    """For each vote: the leaf that gives it, its target, and its value."""

    leaves: Array
    targets: Array
    values: Array


def forest(x: Value, roots: Array, splits: Splits, votes: Votes, targets: int, combine: str = "sum") -> Value:
    """[rows, targets] in float64: the sum, min, max or mean over the trees. A target without a vote gets zero."""
    if combine == "mean":
        return forest(x, roots, splits, votes, targets) / max(len(roots), 1)
    x = x.astype(FLOAT64 if x.dtype == FLOAT64 else FLOAT32)
    op = Forest(targets=targets, features=int(splits.features.max(initial=-1)) + 1, combine=combine)
    count = max(~int(min(roots.min(initial=0), splits.children.min(initial=0))), int(votes.leaves.max(initial=0))) + 1
    trees = Trees._make([roots, *_plain_splits(splits, x.dtype), *_leaves(votes, count, op)])
    trees.check(op.features, targets)
    levels = trees.levels()
    trees = _with_shared_leaves(trees)
    if len(trees.members):
        trees = _with_merged_sets(trees, levels)
    totals = apply(op, x, *map(constant, trees))
    return totals if combine == "sum" else where(totals.equals(op.neutral), 0, totals)


def _plain_splits(splits: Splits, dtype: DType) -> tuple[Array, ...]:
    """With tests on `dtype` that pass exactly the same values."""

    def any_of(*relations: Relation) -> Array:
        return np.isin(splits.relations, relations)

    if (unknown := splits.relations[~any_of(*Relation)]).size:
        raise FusileError(f"{unknown[0]} is not a mode of a split")
    given, single = splits.thresholds, np.flatnonzero(any_of(Relation.EQUAL, Relation.UNEQUAL))
    owners, members = np.concatenate([splits.owners, single]), np.concatenate([splits.members, given[single]])
    with np.errstate(all="ignore"):
        nearest, possible = given.astype(dtype), members.astype(dtype) == members
        too_high = np.where(any_of(Relation.BELOW, Relation.AT_LEAST), nearest >= given, nearest > given)
        thresholds = np.where(too_high, np.nextafter(nearest, dtype.type(-np.inf)), nearest)
    thresholds[(too_high & np.isneginf(nearest)) | (splits.relations >= Relation.EQUAL)] = np.nan
    thresholds[np.isnan(given) & any_of(Relation.AT_LEAST, Relation.ABOVE)] = np.inf
    opposite = any_of(Relation.AT_LEAST, Relation.ABOVE, Relation.UNEQUAL)
    passes_nan = (splits.passes_nan.astype(BOOL) | any_of(Relation.UNEQUAL)) != opposite
    children = np.where(opposite[:, None], splits.children[:, ::-1], splits.children)
    return splits.features, thresholds, passes_nan, children, owners[possible], members[possible].astype(dtype)


def _leaves(votes: Votes, count: int, op: Forest) -> tuple[Array, Array]:
    """Rows that are as narrow as the votes allow: a boosted tree has one value, however many classes there are."""
    if (outside := votes.targets[(votes.targets < 0) | (votes.targets >= op.targets)]).size or op.targets < 1:
        raise FusileError(f"it has {op.targets} targets, but its leaves name {outside[:1].tolist()}")
    firsts = np.full(count, op.targets)
    np.minimum.at(firsts, votes.leaves, votes.targets)
    width = int((votes.targets - firsts[votes.leaves]).max(initial=0)) + 1
    firsts = np.minimum(firsts, op.targets - width)
    leaves = np.full((count, width), op.neutral, FLOAT64 if votes.values.dtype == FLOAT64 else FLOAT32)
    places = votes.leaves * width + votes.targets - firsts[votes.leaves]
    ufunc: np.ufunc = type(REDUCTIONS[op.combine].combine).function  # type: ignore[assignment]
    ufunc.at(leaves.ravel(), places, votes.values.astype(leaves.dtype))
    return leaves, firsts


def _with_shared_leaves(trees: Trees) -> Trees:
    """Equal leaves become one. Most of a grown classifier's are pure, so few are left."""
    rows = np.hstack([trees.leaves.view(np.uint8), trees.first_targets[:, None].view(np.uint8)])
    _, firsts, kinds = np.unique(rows.view(f"V{rows.shape[1]}")[:, 0], return_index=True, return_inverse=True)
    kept = np.sort(firsts)  # a tree's leaves stay together
    renamed = np.concatenate([np.arange(len(trees.features)), ~kept.searchsorted(firsts)[kinds][::-1]])
    return trees._replace(
        roots=renamed[trees.roots],
        children=renamed[trees.children],
        leaves=trees.leaves[kept],
        first_targets=trees.first_targets[kept],
    )


class _Split(NamedTuple):
    feature: int
    threshold: float | None  # None for a NaN, which would equal no other
    passes_nan: bool
    members: frozenset[float]
    passed: int
    failed: int


def _with_merged_sets(trees: Trees, levels: list[Array]) -> Trees:
    """Converters spell a set as a chain of equalities, each with its own copy of the subtree. This undoes that."""
    sets: dict[int, list[float]] = {}
    for owner, member in zip(trees.owners.tolist(), trees.members.tolist(), strict=True):
        sets.setdefault(owner, []).append(member)
    thresholds = np.where(np.isnan(trees.thresholds), None, trees.thresholds.astype(object))  # type: ignore[call-overload]
    given = list(
        zip(trees.features.tolist(), thresholds, trees.passes_nan.tolist(), trees.children.tolist(), strict=True)
    )
    first_alike: dict[_Split, int] = {}
    same: dict[int, int] = {}
    merged: dict[int, _Split] = {}
    for number in np.concatenate(levels)[::-1].tolist():
        feature, threshold, passes_nan, children = given[number]
        passed, failed = (same.get(child, child) for child in children)
        members = frozenset(sets.get(number, ()))
        if (
            members
            and (rest := merged.get(failed))
            and rest.members
            and (rest.feature, rest.passed) == (feature, passed)
        ):
            passes_nan, members, failed = passes_nan or rest.passes_nan, members | rest.members, rest.failed
        merged[number] = _Split(feature, threshold, passes_nan, members, passed, failed)
        same[number] = first_alike.setdefault(merged[number], number)
    return _with_splits(trees, [same.get(root, root) for root in trees.roots.tolist()], merged)


def _with_splits(trees: Trees, roots: list[int], splits: dict[int, _Split]) -> Trees:
    """Those that can be reached, numbered depth first."""
    numbers: dict[int, int] = {}
    pending = roots[::-1]
    while pending:
        if (node := pending.pop()) >= 0 and node not in numbers:
            numbers[node] = len(numbers)
            pending += splits[node].failed, splits[node].passed
    kept, dtype = [splits[node] for node in numbers], trees.thresholds.dtype
    children = [numbers.get(child, child) for split in kept for child in (split.passed, split.failed)]
    return trees._replace(
        roots=np.array([numbers.get(root, root) for root in roots], INT64),
        features=np.array([split.feature for split in kept], INT64),
        thresholds=np.array([split.threshold for split in kept], dtype),
        passes_nan=np.array([split.passes_nan for split in kept], BOOL),
        children=np.array(children, INT64).reshape(-1, 2),
        owners=np.repeat(np.arange(len(kept)), [len(split.members) for split in kept]),
        members=np.array([member for split in kept for member in sorted(split.members)], dtype),
    )
