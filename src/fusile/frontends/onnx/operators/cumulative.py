"""Running sums and products along an axis."""

from fusile.builder.value import Value, apply
from fusile.frontends.onnx.operators.padding import pad_axis
from fusile.frontends.onnx.registry import imports
from fusile.ops.cumulative import Cumulative, CumulativeLogSumExp, CumulativeProduct, CumulativeSum


def _import_cumulative(kind: str, op: type[Cumulative], neutral: int) -> None:
    @imports(kind)
    def cumulative(x: Value, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Value:
        axis = x.axis(axis)
        x = x.reverse(axis) if reverse else x
        if exclusive:
            x = pad_axis(x, axis, 1, -1, fill=x.like(neutral))
        totals = apply(op(axis), x)
        return totals.reverse(axis) if reverse else totals


_import_cumulative("CumSum", CumulativeSum, neutral=0)
_import_cumulative("CumProd", CumulativeProduct, neutral=1)


@imports("LogCumSumExp")
def log_cum_sum_exp(x: Value, *, axis: int = 0) -> Value:
    return apply(CumulativeLogSumExp(axis), x)
