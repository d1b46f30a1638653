"""Reductions over axes."""

from collections.abc import Callable

from fusile.frontend.registry import Ints, imports
from fusile.frontend.value import Value, apply
from fusile.ir.dtypes import working_type
from fusile.ops.reduce import ReduceProd


def _import_reduction(kind: str, reduce: Callable[..., Value]) -> None:
    @imports(kind)
    def reduction(x: Value, axes: Ints = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
        if not axes and not noop_with_empty_axes:
            axes = tuple(range(x.rank))
        result = reduce(x.astype(working_type(x.dtype)), *axes).astype(x.dtype)
        return result if keepdims else result.squeeze(*axes)


_import_reduction("ReduceSum", Value.sum)
_import_reduction("ReduceMean", Value.mean)
_import_reduction("ReduceMax", Value.max)
_import_reduction("ReduceMin", Value.min)
_import_reduction("ReduceProd", lambda x, *axes: apply(ReduceProd(axes), x))
