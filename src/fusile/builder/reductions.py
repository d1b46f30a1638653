"""Reductions, searches and running totals along axes."""

import math
from collections.abc import Callable, Iterable

from fusile.builder.context import Context
from fusile.builder.padding import pad_axis
from fusile.builder.precision import computed_wide
from fusile.builder.value import Value, apply, iota, where
from fusile.errors import FusileError
from fusile.ir.dtypes import (
    is_float,
    working_type,
)
from fusile.ir.guards import Guard
from fusile.ops.cumulative import Cumulative
from fusile.ops.pointwise import IsNaN, Pow


def reduced(reduce: Callable[..., Value], x: Value, axes: Iterable[int], keep_axes: bool = True) -> Value:
    """`reduce(x, *axes)`, in the type that `x` is computed in. An axis may be named twice."""
    axes = sorted({x.axis(axis) for axis in axes})
    result = reduce(x.astype(working_type(x.dtype)), *axes).astype(x.dtype)
    return result if keep_axes else result.squeeze(*axes)


def sum_of_squares(x: Value, *axes: int) -> Value:
    return (x * x).sum(*axes)


@computed_wide
def length(x: Value, *axes: int) -> Value:
    return sum_of_squares(x, *axes).sqrt()


@computed_wide
def log_sum(x: Value, *axes: int) -> Value:
    return x.sum(*axes).log()


@computed_wide
def log_sum_exp(x: Value, *axes: int) -> Value:
    peak = x.max(*axes)
    shift = where(abs(peak) < math.inf, peak, 0)
    return log_sum((x - shift).exp(), *axes) + shift


def raised(x: Value, p: float) -> Value:
    """`|x| ** p`, a term of an Lp norm."""
    if p <= 0:
        raise FusileError(f"p must be positive, not {p}")
    return abs(x) if p == 1 else x * x if p == 2 else apply(Pow(), abs(x), x.like(p))


def root(total: Value, p: float) -> Value:
    return total if p == 1 else total.sqrt() if p == 2 else apply(Pow(), total, total.like(1 / p))


def positions(x: Value, axis: int) -> Value:
    """Each element's index on `axis`, ready to broadcast against `x`."""
    axis = x.axis(axis)
    return iota(x.dims[axis]).unsqueeze(*(other for other in range(x.rank) if other != axis))


def _hits(x: Value, extreme: Value) -> Value:
    """A NaN is the extreme of its row, although it equals nothing."""
    return x.equals(extreme) | apply(IsNaN(), x) if is_float(x.dtype) else x.equals(extreme)


def first_hit(x: Value, extreme: Value, axis: int) -> Value:
    """The lowest index on `axis` at which `x` reaches `extreme`."""
    return where(_hits(x, extreme), positions(x, axis), x.dims[axis] - 1).min(axis)


def _last_hit(x: Value, extreme: Value, axis: int) -> Value:
    return where(_hits(x, extreme), positions(x, axis), 0).max(axis)


def index_of_extreme(
    context: Context, extreme: Callable[[Value, int], Value], x: Value, axis: int, last: bool = False
) -> Value:
    """Where `Value.max` or `Value.min` finds its result. The axis stays, with size 1."""
    context.assume(Guard(1, "<=", x.dims[x.axis(axis)], f"axis {axis} is empty, so it has no extreme"))
    return (_last_hit if last else first_hit)(x, extreme(x, axis), axis)


def cumulative(
    op: type[Cumulative], x: Value, axis: int, shifted_in: float | None = None, reverse: bool = False
) -> Value:
    """With `shifted_in`, the totals start from that number, and each leaves out its own element."""
    axis = x.axis(axis)
    x = x.reverse(axis) if reverse else x
    if shifted_in is not None:
        x = pad_axis(x, axis, 1, -1, fill=x.like(shifted_in))
    totals = apply(op(axis), x)
    return totals.reverse(axis) if reverse else totals
