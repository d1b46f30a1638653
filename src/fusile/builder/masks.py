"""Tensors whose elements depend on their places."""

from fusile.builder.context import Context
from fusile.builder.padding import blank
from fusile.builder.value import Operand, Value, iota, where
from fusile.errors import FusileError
from fusile.ir.dims import Size
from fusile.ir.guards import Guard


def triangle(x: Value, edge: Operand, upper: bool) -> Value:
    """Each matrix with zeros below or above the diagonal `edge`."""
    if x.rank < 2:
        raise FusileError(f"it takes matrices, not {x.shape}")
    diagonals = iota(x.dims[-1]) - iota(x.dims[-2]).unsqueeze(1)
    return where(diagonals >= edge if upper else diagonals <= edge, x, blank(x))


def one_hot(context: Context, indices: Value, depth: Size, axis: int = -1) -> Value:
    """Booleans, with a new axis of `depth` classes."""
    context.assume(Guard(0, "<=", depth, "the depth cannot be {1}"))
    indices = indices.unsqueeze(axis)
    return indices.equals(iota(depth).reshape(depth, *[1] * (indices.rank - 1 - indices.axis(axis))))
