"""Matrix products."""

from fusile.frontend.registry import imports
from fusile.frontend.value import Value


@imports("MatMul")
def matmul(a: Value, b: Value) -> Value:
    """A vector is a row on the left and a column on the right, and that axis leaves the result."""
    result = (a.unsqueeze(0) if a.rank == 1 else a) @ (b.unsqueeze(1) if b.rank == 1 else b)
    return result.squeeze(*[-2] * (a.rank == 1), *[-1] * (b.rank == 1))


@imports("Gemm")
def gemm(
    a: Value, b: Value, c: Value | None = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Value:
    result = (a.transpose(1, 0) if transA else a) @ (b.transpose(1, 0) if transB else b) * alpha
    return result if c is None or beta == 0 else result + c * beta
