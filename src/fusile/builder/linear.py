"""Matrix products."""

from fusile.builder.context import Context
from fusile.builder.value import Value
from fusile.ir.dtypes import FLOAT64, is_float
from fusile.ir.shape import broadcast_guards


def matmul(a: Value, b: Value) -> Value:
    """A vector is a row on the left and a column on the right, and that axis leaves the result."""
    result = (a.unsqueeze(0) if a.rank == 1 else a) @ (b.unsqueeze(1) if b.rank == 1 else b)
    return result.squeeze(*[-2] * (a.rank == 1), *[-1] * (b.rank == 1))


def scaled_product(context: Context, a: Value, b: Value, c: Value | None, alpha: float = 1, beta: float = 1) -> Value:
    """`alpha * (a @ b) + beta * c`. If `beta` is 0, not even a NaN in `c` counts."""
    product = matmul(a, b)
    dtype = a.dtype if is_float(a.dtype) or alpha % 1 == beta % 1 == 0 else FLOAT64

    def scaled(x: Value, factor: float) -> Value:
        return x.astype(dtype) if factor == 1 else x.astype(dtype) * factor

    if c is None or beta == 0:
        return scaled(product, alpha).astype(a.dtype)
    for guard in broadcast_guards(product.dims, c.dims):
        context.assume(guard)
    return (scaled(product, alpha) + scaled(c, beta)).astype(a.dtype)
