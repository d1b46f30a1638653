"""Linear models and support vector machines of `ai.onnx.ml`. They compute in float32, as their results are."""

import numpy as np

from fusile.builder import support_vectors as svm
from fusile.builder.value import Value, constant
from fusile.errors import FusileError
from fusile.frontends.onnx.operators.ml_scores import (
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
from fusile.ir.dtypes import FLOAT32, INT64, Array


def _matrix(name: str, values: Table, rows: int) -> Array:
    values = table(values, dtype=FLOAT32)
    if rows < 1 or not len(values) or len(values) % rows:
        raise FusileError(f"its {len(values)} {name} do not make {rows} rows")
    return np.asarray(values.reshape(rows, -1))


def _shifted(scores: Value, name: str, offsets: Table) -> Value:
    if len(offsets := table(offsets, dtype=FLOAT32)) not in (0, 1, scores.dims[1]):
        raise FusileError(f"it has {scores.dims[1]} scores for a row, but {len(offsets)} values of {name}")
    return scores + constant(offsets) if len(offsets) else scores


def _linear(x: Value, coefficients: Table, targets: int) -> Value:
    return as_rows(x).astype(FLOAT32) @ constant(_matrix("coefficients", coefficients, targets).T)


@imports_ml("LinearRegressor")
def linear_regressor(
    x: Value, *, coefficients: Table, intercepts: Table = (), targets: int = 1, post_transform: str = "NONE"
) -> Value:
    return transformed(_shifted(_linear(x, coefficients, targets), "intercepts", intercepts), post_transform)


@imports_ml("LinearClassifier")
def linear_classifier(
    x: Value,
    *,
    coefficients: Table,
    intercepts: Table = (),
    classlabels_ints: Table = (),
    classlabels_strings: Table = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Value]:
    labels = labels_from(classlabels_strings, classlabels_ints)
    scores = _shifted(_linear(x, coefficients, np.size(intercepts) or len(labels)), "intercepts", intercepts)
    if (scores.dims[1], len(labels)) == (1, 2):
        both = both_classes(scores, is_chance=post_transform in ("NONE", "PROBIT"))
        return [binary_label(scores, 0, labels), transformed(both, post_transform)]
    return [best_label(scores, labels), transformed(scores, post_transform)]


def _kernel_sums(x: Value, kind: str, parameters: Table, vectors: Table, weights: Array) -> Value:
    similarity = svm.Similarity(kind.lower(), *table(parameters, dtype=FLOAT32).tolist())
    return similarity.weighted(as_rows(x).astype(FLOAT32), _matrix("support_vectors", vectors, len(weights)), weights)


@imports_ml("SVMRegressor")
def svm_regressor(
    x: Value,
    *,
    coefficients: Table,
    rho: Table = (),
    support_vectors: Table = (),
    n_supports: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Table = (),
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Value:
    if n_supports:
        weights = _matrix("coefficients", coefficients, n_supports)
        scores = _kernel_sums(x, kernel_type, kernel_params, support_vectors, weights)
    else:
        scores = _linear(x, coefficients, 1)
    scores = _shifted(scores, "rho", rho)
    return transformed(2 * (scores > 0).astype(FLOAT32) - 1 if one_class else scores, post_transform)


@imports_ml("SVMClassifier")
def svm_classifier(
    x: Value,
    *,
    coefficients: Table,
    rho: Table = (),
    support_vectors: Table = (),
    vectors_per_class: Table = (),
    kernel_type: str = "LINEAR",
    kernel_params: Table = (),
    prob_a: Table = (),
    prob_b: Table = (),
    classlabels_ints: Table = (),
    classlabels_strings: Table = (),
    post_transform: str = "NONE",
) -> list[Value]:
    """The label goes by the votes of the pairs, even where the chances favour another."""
    labels, counts = labels_from(classlabels_strings, classlabels_ints), table(vectors_per_class, dtype=INT64)
    classes = len(labels)
    if not counts.any():
        scores = _shifted(_linear(x, coefficients, classes), "rho", rho)
        return [best_label(scores, labels), transformed(scores, post_transform)]
    duals = _matrix("coefficients", coefficients, classes - 1)
    if len(counts) != classes or counts.min() < 0 or counts.sum() != duals.shape[1]:
        raise FusileError(f"its vectors_per_class do not fit {classes} classes and {duals.shape[1]} vectors")
    sums = _kernel_sums(x, kernel_type, kernel_params, support_vectors, svm.pair_weights(duals, counts))
    scores = margins = _shifted(sums, "rho", rho)
    if np.size(prob_a):
        if not np.size(prob_a) == np.size(prob_b) == margins.dims[1]:
            raise FusileError(f"prob_a and prob_b must each have {margins.dims[1]} values, one for a pair of classes")
        scores = svm.chances(margins, table(prob_a), table(prob_b), classes)
    elif classes == 2:
        scores = both_classes(margins, is_chance=False)
    return [best_label(svm.votes(margins, classes), labels), transformed(scores, post_transform)]
