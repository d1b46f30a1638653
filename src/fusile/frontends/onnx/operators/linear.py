"""Matrix products and determinants."""

from fusile.builder.value import Value, apply
from fusile.errors import FusileError
from fusile.frontends.onnx.registry import imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dtypes import FLOAT64, is_float
from fusile.ir.shape import broadcast_guards
from fusile.ops.linear import Determinant, GroupedMatMul


@imports("MatMul")
def matmul(a: Value, b: Value) -> Value:
    """A vector is a row on the left and a column on the right, and that axis leaves the result."""
    result = (a.unsqueeze(0) if a.rank == 1 else a) @ (b.unsqueeze(1) if b.rank == 1 else b)
    return result.squeeze(*[-2] * (a.rank == 1), *[-1] * (b.rank == 1))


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
    product = matmul(a.move_axis(-1, -2) if transA and a.rank > 1 else a, b.transpose(1, 0) if transB else b)
    dtype = a.dtype if is_float(a.dtype) or alpha % 1 == beta % 1 == 0 else FLOAT64

    def scaled(x: Value, factor: float) -> Value:
        return x.astype(dtype) if factor == 1 else x.astype(dtype) * factor

    if c is None or beta == 0:
        return scaled(product, alpha).astype(a.dtype)
    for guard in broadcast_guards(product.dims, c.dims):
        site.assume(guard)
    return (scaled(product, alpha) + scaled(c, beta)).astype(a.dtype)


@imports("GroupedMatMul")
def grouped_matmul(x: Value, weights: Value, groups: Value, bias: Value | None = None, *, transB: int = 0) -> Value:
    """ONNX's own definition would copy a weight matrix for each row."""
    y = apply(GroupedMatMul(), x, weights.move_axis(-1, -2) if transB else weights, groups)
    return y if bias is None else y + bias.gather(groups)


@imports("Det")
def determinant(x: Value) -> Value:
    return apply(Determinant(), x)
