"""Reductions over axes."""

import math
from collections.abc import Callable

from fusile.builder.precision import widened
from fusile.builder.value import Value, apply, iota, where
from fusile.frontends.onnx.registry import Ints, imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dtypes import is_float, working_type
from fusile.ir.guards import Guard
from fusile.ops.pointwise import IsNaN
from fusile.ops.reduce import ReduceProd


def _sum_of_squares(x: Value, *axes: int) -> Value:
    return (x * x).sum(*axes)


@widened
def _length(x: Value, *axes: int) -> Value:
    return _sum_of_squares(x, *axes).sqrt()


@widened
def _log_sum(x: Value, *axes: int) -> Value:
    return x.sum(*axes).log()


@widened
def _log_sum_exp(x: Value, *axes: int) -> Value:
    peak = x.max(*axes)
    shift = where(abs(peak) < math.inf, peak, 0)
    return _log_sum((x - shift).exp(), *axes) + shift


def _import_reduction(kind: str, reduce: Callable[..., Value]) -> None:
    @imports(kind)
    def reduction(x: Value, axes: Ints = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
        if not axes and not noop_with_empty_axes:
            axes = tuple(range(x.rank))
        axes = tuple(sorted({x.axis(axis) for axis in axes}))
        result = reduce(x.astype(working_type(x.dtype)), *axes).astype(x.dtype)
        return result if keepdims else result.squeeze(*axes)


_import_reduction("ReduceSum", Value.sum)
_import_reduction("ReduceMean", Value.mean)
_import_reduction("ReduceMax", Value.max)
_import_reduction("ReduceMin", Value.min)
_import_reduction("ReduceProd", lambda x, *axes: apply(ReduceProd(axes), x))
_import_reduction("ReduceL1", lambda x, *axes: abs(x).sum(*axes))
_import_reduction("ReduceL2", _length)
_import_reduction("ReduceSumSquare", _sum_of_squares)
_import_reduction("ReduceLogSum", _log_sum)
_import_reduction("ReduceLogSumExp", _log_sum_exp)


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


def _import_search(kind: str, extreme: Callable[[Value, int], Value]) -> None:
    @imports(kind)
    def search(site: Site, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        site.assume(Guard(1, "<=", x.dims[x.axis(axis)], f"axis {axis} is empty, so it has no extreme"))
        index = (_last_hit if select_last_index else first_hit)(x, extreme(x, axis), axis)
        return index if keepdims else index.squeeze(axis)


_import_search("ArgMax", Value.max)
_import_search("ArgMin", Value.min)
