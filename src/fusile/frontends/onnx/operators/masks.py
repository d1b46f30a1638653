"""Operators that choose between two values by an element's place."""

from fusile.builder.value import Value, iota, where
from fusile.errors import FusileError
from fusile.frontends.onnx.operators.padding import blank
from fusile.frontends.onnx.registry import Sizes, imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dtypes import INT64
from fusile.ir.guards import Guard


@imports("Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    if x.rank < 2:
        raise FusileError(f"it takes matrices, not {x.shape}")
    diagonals = iota(x.dims[-1]) - iota(x.dims[-2]).unsqueeze(1)
    edge = diagonals.like(0) if k is None else k.reshape()
    return where(diagonals >= edge if upper else diagonals <= edge, x, blank(x))


@imports("OneHot")
def one_hot(site: Site, indices: Value, depth: Sizes, values: Value, *, axis: int = -1) -> Value:
    if len(depth) != 1:
        raise FusileError(f"the depth must be one number, not {len(depth)}")
    site.assume(Guard(0, "<=", depth[0], "the depth cannot be {1}"))
    indices = indices.astype(INT64).unsqueeze(axis)
    if site.opset >= 11:
        indices = where(indices < 0, indices + depth[0], indices)
    classes = iota(depth[0]).reshape(depth[0], *[1] * (indices.rank - 1 - indices.axis(axis)))
    off, on = (values.reshape(2).slice(0, at, at + 1) for at in range(2))
    return where(indices.equals(classes), on, off)
