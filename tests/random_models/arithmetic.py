"""Families of nodes that compute element by element, or reduce. A family adds a few nodes to the graph `g`."""

import numpy as np

from tests.random_models.drift import BOOL, F16, F32, F64, I8, I32, I64, U8, kinds
from tests.random_models.graph import code


def unary(g, x=None):
    x = x or g.take(kinds="fffiu")
    if x.dtype.kind != "f":
        return g.op(
            g.pick("Not") if x.dtype == BOOL else g.pick("Abs", "Neg", "Sign", "Relu", "BitwiseNot", "Identity"), x
        )
    kind = g.pick(
        *kinds("""Relu Relu Relu Sigmoid Tanh Abs Neg Erf Exp Softplus Softsign HardSigmoid HardSwish LeakyRelu Elu Selu
        Gelu Mish Sin Cos Atan Floor Ceil Round Sign Clip Clip Sqrt Log Reciprocal Pow Identity""")
    )
    if kind == "Clip":
        return g.op(kind, x, g.pick(None, g.const(g.pick(0, -1), x.dtype)), g.const(g.pick(6, 0.5), x.dtype))
    if kind in ("Sqrt", "Log", "Reciprocal"):
        x = g.op("Add", g.op("Abs", x), g.const(0.5, x.dtype))
    return g.op(kind, x, *[g.const(g.pick(1, 2, 3, 4), x.dtype)] * (kind == "Pow"))


def binary(g, x=None):
    x = x or g.take(kinds="fiu")
    y = g.partner(x)
    if x.dtype == BOOL:
        return g.op(g.pick("And", "Or", "Xor"), x, y)
    kind = g.pick(*kinds("Add Add Add Mul Mul Sub Sub Div Max Min Sum Mean PRelu Where Where Mod"))
    if kind == "Where":
        test = g.op(g.pick("Greater", "Less", "GreaterOrEqual", "LessOrEqual", "Equal"), x, g.partner(x))
        return g.op(kind, test, *g.r.sample([x, y], 2))
    if kind in ("Div", "Mod"):
        y = g.op("Add", g.op("Abs", y), g.const(1, x.dtype))
        y = g.op("Neg", y) if g.chance(0.3) else y
        return g.op(kind, x, y, fmod=(int(x.dtype.kind == "f" or g.chance(0.5)) if kind == "Mod" else None))
    if kind in ("Max", "Min", "Sum", "Mean") and g.chance(0.3):
        return g.op(kind, x, y, g.partner(x))
    if x.dtype.kind != "f" and g.chance(0.2):
        kind = g.pick("BitwiseAnd", "BitwiseOr", "BitwiseXor")
    return g.op(kind, *([x, y] if kind == "PRelu" else g.r.sample([x, y], 2)))


def epilogue(g, y):
    for _ in range(g.pick(0, 1, 1, 2, 3)):
        y = g.pick(unary, binary)(g, y)


def cast(g):
    x, to = g.take(kinds="fiub"), g.pick(F32, F32, F32, F16, F64, I32, I64, I8, U8, BOOL, np.dtype("i2"))
    if x.dtype.kind == "f" and to.kind in "iu":
        x = g.op("Clip", x, g.const(0 if to == U8 else -100, x.dtype), g.const(100, x.dtype))
    epilogue(g, g.op("Cast", x, to=code(to)))


def reduce(g):
    x = g.take(range(1, 7), g.pick("f", "f", "fiu"))
    kind = g.pick(*kinds("Sum Sum Mean Mean Max Max Min Prod L1 L2 SumSquare LogSumExp ArgMax ArgMin CumSum TopK"))
    if x.dtype.kind != "f" and kind in ("Mean", "L2", "LogSumExp", "Prod"):
        kind = "Sum"
    if kind.startswith("Arg"):
        return g.op(kind, x, axis=g.axis(x), keepdims=g.between(0, 1), select_last_index=g.between(0, 1))
    if kind == "CumSum":
        return g.op(kind, x, g.const(g.axis(x), I64), exclusive=g.between(0, 1), reverse=g.between(0, 1))
    if kind == "TopK":
        axis = g.axis(x)
        return g.op(
            kind, x, g.ints(g.between(1, min(g.least(x, axis), 40))), axis=axis, largest=g.between(0, 1), outputs=2
        )
    axes = g.r.sample(range(x.rank), g.pick(1, 1, g.between(1, x.rank)))
    epilogue(g, g.op("Reduce" + kind, x, g.ints(*axes), keepdims=g.between(0, 1)))
    return None
