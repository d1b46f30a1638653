"""Following small integer tensors as arrays of sizes, so that Shape-Gather-Concat-Reshape chains vanish."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusile.ir.dims import Expr, Size, at_most, exact_quotient, maximum, minimum
from fusile.ir.dtypes import BOOL, INT32, INT64, Array
from fusile.ir.guards import Guard
from fusile.ir.op import Op
from fusile.ops import pointwise
from fusile.ops.indexing import Concat, Gather
from fusile.ops.reduce import ReduceProd, ReduceSum
from fusile.ops.views import View

TRACKED_TYPES = (INT32, INT64, BOOL)
TRACKED_ELEMENTS = 64


def _nonnegative(*sizes: Size) -> bool:
    return all(at_most(0, size) for size in sizes)


def _divide(a: Size, b: Size) -> Size | None:
    return a // b if _nonnegative(a, b) else exact_quotient(a, b)


# None means that the answer depends on the call.
_ELEMENTWISE: dict[type[Op], Callable[..., Size | None]] = {
    pointwise.Add: lambda a, b: a + b,
    pointwise.Sub: lambda a, b: a - b,
    pointwise.Mul: lambda a, b: a * b,
    pointwise.Div: _divide,
    pointwise.Remainder: lambda a, b: a % b if _nonnegative(a, b - 1) else None,
    pointwise.Neg: lambda a: -a,
    pointwise.Abs: lambda a: maximum(a, -a),
    pointwise.Relu: lambda a: maximum(a, 0),
    pointwise.Min: minimum,
    pointwise.Max: maximum,
    pointwise.Clip: lambda x, low, high: minimum(maximum(x, low), high),
    pointwise.Equal: lambda a, b: Guard(a, "==", b).verdict(),
    pointwise.Less: lambda a, b: Guard(a + 1, "<=", b).verdict(),
    pointwise.LessEqual: lambda a, b: Guard(a, "<=", b).verdict(),
    pointwise.Where: lambda condition, a, b: a if condition else b,
}


def is_symbolic(sizes: Array) -> bool:
    return any(isinstance(size, Expr) for size in sizes.flat)


def track(op: Op, operands: Sequence[Array]) -> Array | None:
    """`op` on object arrays of sizes, if the result is one too."""
    result: Any = None
    match op:
        case View() | Concat() if not op.symbols:
            result = op.evaluate(*operands)
        case Gather() if not is_symbolic(operands[1]):
            result = op.evaluate(operands[0], operands[1].astype(INT64))
        case pointwise.Convert(dtype) if dtype in (INT32, INT64):
            result = operands[0]
        case ReduceSum(axes):
            result = operands[0].sum(axes, keepdims=True)
        case ReduceProd(axes):
            result = operands[0].prod(axes, keepdims=True)
        case _ if type(op) in _ELEMENTWISE:
            result = np.frompyfunc(_ELEMENTWISE[type(op)], len(operands), 1)(*operands)
    sizes = np.asarray(result, object)
    return None if any(size is None for size in sizes.flat) else sizes
