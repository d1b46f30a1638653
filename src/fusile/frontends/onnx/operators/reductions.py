"""Reductions, searches and running totals along axes."""

from collections.abc import Callable

from fusile.builder import reductions
from fusile.builder.value import Value, apply
from fusile.frontends.onnx.registry import Ints, imports
from fusile.frontends.onnx.site import Site
from fusile.ops.cumulative import Cumulative, CumulativeLogSumExp, CumulativeProduct, CumulativeSum
from fusile.ops.reduce import ReduceProd


def _import_reduction(kind: str, reduce: Callable[..., Value]) -> None:
    @imports(kind)
    def reduction(x: Value, axes: Ints = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
        return reductions.reduced(reduce, x, axes if axes or noop_with_empty_axes else range(x.rank), bool(keepdims))


_import_reduction("ReduceSum", Value.sum)
_import_reduction("ReduceMean", Value.mean)
_import_reduction("ReduceMax", Value.max)
_import_reduction("ReduceMin", Value.min)
_import_reduction("ReduceProd", lambda x, *axes: apply(ReduceProd(axes), x))
_import_reduction("ReduceL1", lambda x, *axes: abs(x).sum(*axes))
_import_reduction("ReduceL2", reductions.length)
_import_reduction("ReduceSumSquare", reductions.sum_of_squares)
_import_reduction("ReduceLogSum", reductions.log_sum)
_import_reduction("ReduceLogSumExp", reductions.log_sum_exp)


def _import_search(kind: str, extreme: Callable[[Value, int], Value]) -> None:
    @imports(kind)
    def search(site: Site, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        index = reductions.index_of_extreme(site, extreme, x, axis, last=bool(select_last_index))
        return index if keepdims else index.squeeze(axis)


_import_search("ArgMax", Value.max)
_import_search("ArgMin", Value.min)


def _import_cumulative(kind: str, op: type[Cumulative], neutral: int) -> None:
    @imports(kind)
    def cumulative(x: Value, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Value:
        return reductions.cumulative(op, x, axis, neutral if exclusive else None, bool(reverse))


_import_cumulative("CumSum", CumulativeSum, neutral=0)
_import_cumulative("CumProd", CumulativeProduct, neutral=1)


@imports("LogCumSumExp")
def log_cum_sum_exp(x: Value, *, axis: int = 0) -> Value:
    return apply(CumulativeLogSumExp(axis), x)
