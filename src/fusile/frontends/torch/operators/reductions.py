"""Reductions, searches and running totals. An axis that is not kept goes when the result is reshaped."""

import math
from collections.abc import Callable
from functools import partial

from fusile.builder import activations, attention, reductions
from fusile.builder.precision import widened
from fusile.builder.value import Value, apply
from fusile.frontends.torch.operators.shapes import with_axis
from fusile.frontends.torch.registry import Ints, imports
from fusile.frontends.torch.site import Site
from fusile.ir.dims import product
from fusile.ir.dtypes import BOOL, UINT8
from fusile.ops import pointwise
from fusile.ops.cumulative import Cumulative, CumulativeLogSumExp, CumulativeProduct, CumulativeSum
from fusile.ops.reduce import ReduceProd

Axes = Ints | int | None


def _axes(x: Value, axes: Axes) -> list[int]:
    """None, and an empty list, stand for all."""
    return [x.axis(axes)] if isinstance(axes, int) else sorted(map(x.axis, axes or range(x.rank)))


def _reduce(function: Callable[..., Value], site: Site, x: Value, *, dim: Axes = None) -> Value:
    [x] = site.promoted(with_axis(x))
    return function(x, *_axes(x, dim))


_REDUCTIONS: dict[str, Callable[..., Value]] = {
    "sum sum.dim_IntList": Value.sum,
    "mean mean.dim": Value.mean,
    "amax max": Value.max,
    "amin min": Value.min,
    "prod prod.dim_int": lambda x, *axes: apply(ReduceProd(axes), x),
    "logsumexp": reductions.log_sum_exp,
}
for _names, _function in _REDUCTIONS.items():
    imports(*_names.split())(partial(_reduce, _function))


def _quantify(function: Callable[..., Value], x: Value, *, dim: Axes = None) -> Value:
    """Here an empty list stands for no axis."""
    x = with_axis(x.astype(BOOL))
    return x if dim == () else function(x, *_axes(x, dim))


imports("any", "any.dim", "any.dims")(partial(_quantify, Value.max))
imports("all", "all.dim", "all.dims")(partial(_quantify, Value.min))


def _extreme(function: Callable[..., Value], site: Site, x: Value, axis: int | None) -> list[Value]:
    """The extremes and their places; without an axis, among all elements."""
    x = x.astype(UINT8) if x.dtype == BOOL else x
    x, axis = (x.reshape(x.shape.elements), 0) if axis is None else (with_axis(x), axis)
    return [function(x, axis), reductions.index_of_extreme(site, function, x, axis)]


def _place_of_extreme(function: Callable[..., Value], site: Site, x: Value, axis: int | None) -> Value:
    return _extreme(function, site, x, axis)[1]


for _name, _function in (("max", Value.max), ("min", Value.min)):
    imports(f"{_name}.dim")(partial(_extreme, _function))
    imports(f"arg{_name}")(partial(_place_of_extreme, _function))


@imports("var_mean.correction")
def variance_and_mean(x: Value, dim: Axes, correction: float | None) -> list[Value]:
    x = widened(with_axis(x))
    mean = x.mean(*(axes := _axes(x, dim)))
    freedom = x.like(product(x.dims[axis] for axis in axes)) - (1 if correction is None else correction)
    return [reductions.sum_of_squares(x - mean, *axes) / freedom.at_least(0), mean]


@imports("var.correction")
def variance(x: Value, dim: Axes, correction: float | None) -> Value:
    return variance_and_mean(x, dim, correction)[0]


@imports("linalg_vector_norm")
def vector_norm(site: Site, x: Value, order: float, dim: Axes) -> Value:
    [x] = site.promoted(with_axis(x))
    axes = _axes(x, dim)
    if math.isinf(order):
        return abs(x).max(*axes) if order > 0 else abs(x).min(*axes)
    if order == 0:
        return (~x.equals(0)).astype(x.dtype).sum(*axes)
    terms = reductions.raised(x, order) if order > 0 else apply(pointwise.Pow(), abs(x), x.like(order))
    return reductions.root(terms.sum(*axes), order)


def _accumulate(op: type[Cumulative], site: Site, x: Value, axis: int) -> Value:
    return reductions.cumulative(op, site.promoted(with_axis(x))[0], axis)


imports("cumsum")(partial(_accumulate, CumulativeSum))
imports("cumprod")(partial(_accumulate, CumulativeProduct))
imports("logcumsumexp")(partial(_accumulate, CumulativeLogSumExp))


@imports("_softmax")
def softmax(site: Site, x: Value, axis: int) -> Value:
    return activations.softmax(with_axis(x).astype(site.dtype), axis=axis)


@imports("_log_softmax")
def log_softmax(site: Site, x: Value, axis: int) -> Value:
    return activations.log_softmax(with_axis(x).astype(site.dtype), axis=axis)


@imports("_safe_softmax")
def safe_softmax(site: Site, x: Value, axis: int) -> Value:
    return attention.guarded_softmax(site.promoted(with_axis(x))[0], axis)
