"""Matrix products and determinants."""

from fusile.builder.einsum import einsum
from fusile.builder.experts import Dispatch
from fusile.builder.linear import matmul, scaled_product
from fusile.builder.value import Value, apply
from fusile.errors import FusileError
from fusile.frontends.onnx.registry import imports
from fusile.frontends.onnx.site import Site
from fusile.ir.guards import Guard
from fusile.ops.linear import Determinant

imports("Einsum")(einsum)
imports("MatMul")(matmul)


@imports("Gemm")
def gemm(
    site: Site,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if b.rank != 2:
        raise FusileError(f"its second input must be a matrix, not {b.shape}")
    a, b = a.move_axis(-1, -2) if transA and a.rank > 1 else a, b.transpose(1, 0) if transB else b
    return scaled_product(site, a, b, c, alpha, beta)


@imports("GroupedMatMul")
def grouped_matmul(
    site: Site, x: Value, weights: Value, groups: Value, bias: Value | None = None, *, transB: int = 0
) -> Value:
    """ONNX's own definition would copy a weight matrix for each row."""
    if x.rank != 2 or groups.rank != 2:
        raise FusileError(f"its rows and groups must be matrices, not {x.shape} and {groups.shape}")
    site.assume(Guard(x.dims[0], "==", groups.dims[0], "it has {} rows, but groups for {}"))
    dispatch = Dispatch.of(groups)
    return dispatch.collect(dispatch.linear(dispatch.spread(x), weights.move_axis(-1, -2) if transB else weights, bias))


@imports("Det")
def determinant(x: Value) -> Value:
    return apply(Determinant(), x)
