"""Following small integer tensors as arrays of sizes, so that Shape-Gather-Concat-Reshape chains vanish."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from fusile.ir.dims import Expr, Size, at_most, exact_quotient, is_unwieldy, maximum, minimum, typical
from fusile.ir.dtypes import BOOL, INT32, INT64, Array, DType, finite_range
from fusile.ir.guards import Guard
from fusile.ir.module import Instruction
from fusile.ir.op import Op
from fusile.ops import pointwise
from fusile.ops.indexing import Concat, Gather
from fusile.ops.reduce import Reduce
from fusile.ops.views import View

TRACKED_TYPES = (INT32, INT64, BOOL)
TRACKED_ELEMENTS = 64


def divide_toward_zero(a: Size, b: Size) -> Size | None:
    if at_most(0, b):
        return maximum(a, 0) // b - maximum(-a, 0) // b
    return divide_toward_zero(-a, -b) if at_most(b, 0) else exact_quotient(a, b)


def _remainder(a: Size, b: Size) -> Size | None:
    """By zero it is not defined, so any answer will do."""
    quotient = divide_toward_zero(a, b)
    return None if quotient is None else a - quotient * b


def _is_nonzero(size: Size) -> bool | None:
    verdict = Guard(size, "==", 0).verdict()
    return None if verdict is None else not verdict


# None means that the answer depends on the call.
_ELEMENTWISE: dict[type[Op], Callable[..., Size | None]] = {
    pointwise.Add: lambda a, b: a + b,
    pointwise.Sub: lambda a, b: a - b,
    pointwise.Mul: lambda a, b: a * b,
    pointwise.Div: divide_toward_zero,
    pointwise.Remainder: _remainder,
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


def track(instruction: Instruction, operands: Sequence[Array]) -> Array | None:
    """The instruction on object arrays of sizes, if the result is one too. It holds under its `range_guards`."""
    result: Any = None
    match op := instruction.op:
        case View() | Concat() if not op.symbols:
            result = op.evaluate(*operands)
        case Gather() if not is_symbolic(operands[1]):
            result = op.evaluate(operands[0], operands[1].astype(INT64))
        case pointwise.Convert(dtype) if dtype == BOOL:
            result = np.frompyfunc(_is_nonzero, 1, 1)(*operands)
        case pointwise.Convert():
            result = operands[0] + 0  # booleans become integers
        case Reduce(axes) if operands[0].size:
            combine = np.frompyfunc(_ELEMENTWISE[type(op.combine)], 2, 1)
            result = reduce(lambda sizes, axis: combine.reduce(sizes, axis, keepdims=True), axes, operands[0])
        case _ if type(op) in _ELEMENTWISE:
            result = np.frompyfunc(_ELEMENTWISE[type(op)], len(operands), 1)(*operands)
    sizes = np.asarray(result, object)
    if instruction.dtype not in TRACKED_TYPES:  # `deduction` has floats moved about here
        return sizes
    low, high = finite_range(instruction.dtype)
    unfit = (size is None or is_unwieldy(size) or not low <= typical(size) <= high for size in sizes.flat)
    return None if any(unfit) else sizes


def range_guards(sizes: Iterable[Size], dtype: DType) -> list[Guard]:
    """What keeps formulas from wrapping in this type. No tensor is large enough to make them wrap in int64."""
    if dtype != INT32:
        return []
    low, high = map(int, finite_range(dtype))
    formulas = (size for size in sizes if isinstance(size, Expr))
    return [guard for size in formulas for guard in (Guard(low, "<=", size), Guard(size, "<=", high))]
