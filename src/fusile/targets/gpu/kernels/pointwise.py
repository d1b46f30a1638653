"""Each pointwise operator on values in registers."""

import math
import operator
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial

from fusile.ir.builtins import Literal, Parameter
from fusile.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, is_float, working_type
from fusile.ir.module import Instruction, Module, ancestors
from fusile.ir.op import Op
from fusile.ops import pointwise
from fusile.targets.common.pointwise import Primitives, integer_power, number_in, squaring_step
from fusile.targets.gpu.codegen.kernel import Kernel
from fusile.targets.gpu.codegen.value import Value, constant


def _library(name: str) -> Callable[..., Value]:
    return lambda x, *others: x.call(f"libdevice.{name}", *others)


def _quotient(a: Value, b: Value) -> Value:
    return a.call("tl.div_rn", b) if a.dtype == FLOAT32 else a / b if is_float(a.dtype) else a // b


def _natural_power(k: Kernel, base: Value, exponent: Value) -> Value:
    nothing = base * 0 + exponent * 0  # variables must begin with their full block size
    power, factor = k.variable(nothing + 1, "power"), k.variable(base + nothing, "factor")
    bits = k.variable(exponent, "bits")
    with k.loop(0, 8 * base.dtype.itemsize):
        power.value, factor.value, bits.value = squaring_step(power.value, factor.value, bits.value)
    return power.value


def _extreme(name: str, logical: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    def pick(a: Value, b: Value) -> Value:
        return logical(a, b) if a.dtype == BOOL else a.call(f"tl.{name}", b, propagate_nan="tl.PropagateNan.ALL")

    return pick


maximum, minimum = _extreme("maximum", operator.or_), _extreme("minimum", operator.and_)

EMITTERS: dict[type[Op], Callable[..., Value]] = {
    **Primitives(_quotient, _library("fmod"), maximum, minimum, _library("exp")).emitters(),
    pointwise.Pow: _library("pow"),
    pointwise.IntegerPow: integer_power,
    pointwise.Relu: lambda x: maximum(x, x.like(0)),
    pointwise.Less: lambda a, b: ~a & b if a.dtype == BOOL else a < b,
    pointwise.LessEqual: lambda a, b: ~a | b if a.dtype == BOOL else a <= b,
    pointwise.Floor: _library("floor"),
    pointwise.Ceil: _library("ceil"),
    pointwise.Round: _library("nearbyint"),
    pointwise.Sqrt: lambda x: x.call("tl.sqrt_rn" if x.dtype == FLOAT32 else "tl.sqrt"),
    pointwise.Log: _library("log"),
    pointwise.Expm1: _library("expm1"),
    pointwise.Log1p: _library("log1p"),
    pointwise.Sin: _library("sin"),
    pointwise.Cos: _library("cos"),
    pointwise.Atan: _library("atan"),
    pointwise.Tanh: _library("tanh"),
    pointwise.Erf: lambda x: x.call("tl.erf"),
}


def quick_exp(x: Value) -> Value:
    return (x * math.log2(math.e)).call("tl.exp2")


def _quick_erf(x: Value) -> Value:
    """Within 1e-6, by a minimax fit of log2(erfc(t)) / t. That is absolute, so it serves only as a term of a sum."""
    t, fit = x.call("tl.abs"), x.like(-0.00294416863)
    for coefficient in (0.0295900796, -0.148665667, -0.918509364, -1.62788904):
        fit = fit.times_plus(t, coefficient)
    size = 1 - (fit * t).call("tl.exp2")
    return (size.bits_as(INT32) | (x.bits_as(INT32) & -(1 << 31))).bits_as(FLOAT32)


# Float32 functions that are a few ulps off, for chains whose result is rounded to 16 bits anyway.
_QUICK: dict[type[Op], Callable[..., Value]] = {
    pointwise.Div: lambda a, b: a * (1 / b),
    pointwise.Sqrt: lambda x: x.call("tl.sqrt"),
    pointwise.Exp: quick_exp,
    pointwise.Sigmoid: lambda x: 1 / (1 + quick_exp(-x)),
}
_STEPS = pointwise.Floor | pointwise.Ceil | pointwise.Round | pointwise.Remainder | pointwise.Comparison


def is_smooth(body: Module) -> bool:
    """Whether an error in the last bits of float32 stays that small on its way to the result."""
    converted = (at.dtype for at in body if isinstance(at.op, pointwise.Convert))
    return all(is_float(x) and x.itemsize > 1 for x in converted) and not any(isinstance(at.op, _STEPS) for at in body)


def may_be_quick(body: Module) -> bool:
    return all(is_float(at.dtype) and at.dtype.itemsize == 2 for at in body.results) and is_smooth(body)


def _emitter(at: Instruction, quick: bool) -> Callable[..., Value]:
    if not quick or working_type(at.dtype) != FLOAT32:
        return EMITTERS[type(at.op)]
    if isinstance(at.op, pointwise.Erf) and all(isinstance(reader.op, pointwise.Add) for reader in at.readers):
        return _quick_erf
    return _QUICK.get(type(at.op), EMITTERS[type(at.op)])


def _contracted(at: Instruction, known: Mapping[Instruction, Value]) -> Value | None:
    """A sum that takes in a product. One that has other readers is rounded for all alike: softmax needs that."""
    if not isinstance(at.op, pointwise.Add | pointwise.Sub) or at.dtype not in (FLOAT32, FLOAT64):
        return None
    for product, other in (at.inputs, at.inputs[::-1]):
        if isinstance(product.op, pointwise.Mul) and len(product.readers) == 1 and product is not other:
            (a, b), term = (known[x] for x in product.inputs), known[other]
            if isinstance(at.op, pointwise.Sub):
                a, term = (a, -term) if product is at.inputs[0] else (-a, term)
            return a.times_plus(b, term)
    return None


def emit_chain(
    k: Kernel,
    wanted: Instruction,
    known: MutableMapping[Instruction, Value],
    read: Callable[[Instruction], Value],
    quick: bool,
) -> Value:
    """Computes `wanted`. `read` loads a parameter, and `known` remembers all that is computed."""
    steps = ancestors(wanted, stop=known.__contains__)
    for at in sorted(steps, key=lambda at: not isinstance(at.op, Parameter)):  # loads first, to wait for them together
        if isinstance(at.op, Literal):
            known[at] = constant(number_in(at.op), working_type(at.dtype))
        elif isinstance(at.op, Parameter):
            known[at] = read(at)
        else:
            emit = _emitter(at, quick)
            looping = {"natural_power": partial(_natural_power, k)} if isinstance(at.op, pointwise.IntegerPow) else {}
            result = _contracted(at, known) or emit(*(known[x] for x in at.inputs), **looping)
            known[at] = k.let(k.rounded(result, at.dtype))
    return known[wanted]
