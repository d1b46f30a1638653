"""Tree ensembles of `ai.onnx.ml`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fusile.builder.trees import Relation, Splits, Votes, forest
from fusile.builder.value import Value, constant
from fusile.errors import FusileError
from fusile.frontends.onnx.operators.ml_scores import (
    TRANSFORMS,
    Table,
    as_rows,
    best_label,
    binary_label,
    both_classes,
    imports_ml,
    labels_from,
    table,
    transformed,
)
from fusile.ir.dtypes import FLOAT32, FLOAT64, INT64, Array, working_type

_LEAF = -1
_MODES = {
    **{f"BRANCH_{name}": code for code, name in enumerate(["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"])},
    "LEAF": _LEAF,
}
_AGGREGATES = {"AVERAGE": "mean", "SUM": "sum", "MIN": "min", "MAX": "max"}  # in the order of their numbers


def _columns(prefix: str, **given: Array) -> list[Array]:
    """Attributes that must be equally long."""
    if len({len(column) for column in given.values()}) > 1:
        lengths = ", ".join(f"{prefix}_{name} has {len(column)}" for name, column in given.items())
        raise FusileError(f"its lists differ in length: {lengths}")
    return list(given.values())


def _integers(values: Table) -> Array:
    return table(values, dtype=INT64)


def _flags(values: Table, count: int) -> Array:
    return table(values, np.zeros(count)).astype(bool)


def _named(name: str, value: str | int, choices: dict[str, Any]) -> str:
    """The choice that an attribute gives by its name or its number."""
    if (found := dict(enumerate(choices)).get(value) if isinstance(value, int) else value) not in choices:
        raise FusileError(f"its {name} is one of {list(choices)}, not {value!r}")
    return str(found)


@dataclass(kw_only=True)
class _NumberedNodes:
    """Before opset 5, splits and leaves stand in one list, and are known by a tree's number and one within it."""

    nodes_treeids: Table = ()
    nodes_nodeids: Table = ()
    nodes_modes: Table = ()
    nodes_featureids: Table = ()
    nodes_truenodeids: Table = ()
    nodes_falsenodeids: Table = ()
    nodes_missing_value_tracks_true: Table = ()
    nodes_values: Table = ()
    nodes_values_as_tensor: Table = ()
    nodes_hitrates: Table = ()
    nodes_hitrates_as_tensor: Table = ()
    base_values: Table = ()
    base_values_as_tensor: Table = ()

    def totals(self, x: Value, votes: list[Array], targets: int, combine: str = "sum") -> Value:
        """`votes` holds their trees, nodes, targets and values."""
        trees, numbers, modes, features, thresholds, passes_nan, *children = _columns(
            "nodes",
            treeids=_integers(self.nodes_treeids),
            nodeids=_integers(self.nodes_nodeids),
            modes=self._relations(),
            featureids=_integers(self.nodes_featureids),
            values=table(self.nodes_values_as_tensor, self.nodes_values, dtype=FLOAT64),
            missing_value_tracks_true=_flags(self.nodes_missing_value_tracks_true, np.size(self.nodes_modes)),
            truenodeids=_integers(self.nodes_truenodeids),
            falsenodeids=_integers(self.nodes_falsenodeids),
        )
        if not len(trees):
            raise FusileError("it has no trees")
        is_split = modes != _LEAF
        nodes = np.where(is_split, np.cumsum(is_split) - 1, -np.cumsum(~is_split))
        names, firsts = np.unique(trees + 1j * numbers, return_index=True)

        def find(trees: Array, numbers: Array) -> Array:
            places = names.searchsorted(wanted := trees + 1j * numbers).clip(max=len(names) - 1)
            if (absent := np.flatnonzero(names[places] != wanted)).size:
                raise FusileError(f"its tree {trees[absent[0]]} has no node {numbers[absent[0]]}")
            return np.asarray(nodes[firsts[places]])

        below = np.stack([find(trees[is_split], side[is_split]) for side in children], 1)
        splits = Splits(modes[is_split], features[is_split], thresholds[is_split], passes_nan[is_split], below)
        roots = nodes[np.sort(np.unique(trees, return_index=True)[1])]
        voters = find(votes[0], votes[1])
        by_leaves = Votes(*(column[voters < 0] for column in (~voters, *votes[2:])))
        totals = forest(as_rows(x), roots, splits, by_leaves, targets, combine)
        if len(base := table(self.base_values_as_tensor, self.base_values, dtype=FLOAT64)) not in (0, 1, targets):
            raise FusileError(f"it has {targets} targets, but {len(base)} base_values")
        return (totals + constant(base) if len(base) else totals).astype(FLOAT32)

    def _relations(self) -> Array:
        modes = table(self.nodes_modes).tolist()
        for mode in set(modes):
            _named("nodes_modes", str(mode), _MODES)
        return np.fromiter(map(_MODES.__getitem__, modes), INT64)


def _votes(prefix: str, trees: Table, nodes: Table, targets: Table, weights: Array) -> list[Array]:
    return _columns(prefix, treeids=_integers(trees), nodeids=_integers(nodes), ids=_integers(targets), weights=weights)


@imports_ml("TreeEnsembleRegressor")
def tree_ensemble_regressor(
    x: Value,
    *,
    n_targets: int = 1,
    target_treeids: Table = (),
    target_nodeids: Table = (),
    target_ids: Table = (),
    target_weights: Table = (),
    target_weights_as_tensor: Table = (),
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **nodes: Table,
) -> Value:
    votes = _votes(
        "target", target_treeids, target_nodeids, target_ids, table(target_weights_as_tensor, target_weights)
    )
    combine = _AGGREGATES[_named("aggregate_function", aggregate_function, _AGGREGATES)]
    return transformed(_NumberedNodes(**nodes).totals(x, votes, n_targets, combine), post_transform)


@imports_ml("TreeEnsembleClassifier")
def tree_ensemble_classifier(
    x: Value,
    *,
    classlabels_int64s: Table = (),
    classlabels_strings: Table = (),
    class_treeids: Table = (),
    class_nodeids: Table = (),
    class_ids: Table = (),
    class_weights: Table = (),
    class_weights_as_tensor: Table = (),
    post_transform: str = "NONE",
    **nodes: Table,
) -> list[Value]:
    """If the leaves of two classes all vote for one, converters mean the second, whichever they name."""
    labels, numbered = labels_from(classlabels_strings, classlabels_int64s), _NumberedNodes(**nodes)
    votes = _votes("class", class_treeids, class_nodeids, class_ids, table(class_weights_as_tensor, class_weights))
    if len(labels) != 2 or len(named := np.unique(votes[2])) != 1:
        scores = numbered.totals(x, votes, len(labels))
        return [best_label(scores, labels), transformed(scores, post_transform)]
    base = table(numbered.base_values_as_tensor, numbered.base_values)
    numbered.base_values_as_tensor = base[named] if len(base) == 2 else base
    score = numbered.totals(x, [*votes[:2], np.zeros_like(votes[2]), votes[3]], 1)
    is_chance = post_transform in ("NONE", "PROBIT") and bool((votes[3] >= 0).all())
    label = binary_label(score, 0.5 if is_chance else 0, labels)
    return [label, transformed(both_classes(score, is_chance), post_transform)]


@imports_ml("TreeEnsemble", since=5)
def tree_ensemble(
    x: Value,
    *,
    tree_roots: Table,
    nodes_modes: Table,
    nodes_featureids: Table,
    nodes_splits: Table,
    nodes_truenodeids: Table,
    nodes_trueleafs: Table,
    nodes_falsenodeids: Table,
    nodes_falseleafs: Table,
    leaf_targetids: Table,
    leaf_weights: Table,
    nodes_missing_value_tracks_true: Table = (),
    nodes_hitrates: Table = (),
    membership_values: Table = (),
    n_targets: int = 1,
    aggregate_function: int = 1,
    post_transform: int = 0,
) -> Value:
    modes, features, thresholds, passes_nan, passed, passed_is_leaf, failed, failed_is_leaf = _columns(
        "nodes",
        modes=_integers(nodes_modes),
        featureids=_integers(nodes_featureids),
        splits=table(nodes_splits, dtype=FLOAT64),
        missing_value_tracks_true=_flags(nodes_missing_value_tracks_true, np.size(nodes_modes)),
        truenodeids=_integers(nodes_truenodeids),
        trueleafs=_integers(nodes_trueleafs),
        falsenodeids=_integers(nodes_falsenodeids),
        falseleafs=_integers(nodes_falseleafs),
    )
    targets, weights = _columns("leaf", targetids=_integers(leaf_targetids), weights=table(leaf_weights))
    roots, children = _integers(tree_roots), np.stack([passed, failed], 1)
    is_leaf = np.stack([passed_is_leaf, failed_is_leaf], 1) != 0
    if min(roots.min(initial=0), children.min(initial=0)) < 0 or children[is_leaf].max(initial=0) >= len(weights):
        raise FusileError("its trees refer to a node or a leaf that does not exist")
    sets = _sets(np.flatnonzero(modes == Relation.MEMBER), table(membership_values, dtype=FLOAT64))
    splits = Splits(modes, features, thresholds, passes_nan, np.where(is_leaf, ~children, children), *sets)
    combine = _AGGREGATES[_named("aggregate_function", aggregate_function, _AGGREGATES)]
    totals = forest(as_rows(x), roots, splits, Votes(np.arange(len(weights)), targets, weights), n_targets, combine)
    transform = _named("post_transform", post_transform, TRANSFORMS)
    return transformed(totals.astype(working_type(x.dtype)), transform).astype(x.dtype)


def _sets(splits: Array, values: Array) -> tuple[Array, Array]:
    """Each member's split, and the members. In `values`, a NaN ends each set."""
    ends = np.isnan(values)
    if (count := np.count_nonzero(ends) + (not ends[-1:].all())) != len(splits):
        raise FusileError(f"{len(splits)} of its nodes test membership, but it has {count} sets")
    return splits[np.cumsum(ends)[~ends]], values[~ends]
