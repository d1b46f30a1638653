"""Putting quantized products into the forms that have kernels."""

from collections.abc import Callable

import numpy as np

from fusile.ir.builtins import Literal
from fusile.ir.dims import all_static
from fusile.ir.dtypes import FLOAT32, INT8, INT32, Array, working_type
from fusile.ir.module import Instruction, Module
from fusile.ops.matmul import MatMul
from fusile.ops.pointwise import Add, Convert, Mul, Sub
from fusile.ops.quantize import DequantizeLinear
from fusile.ops.quantized_products import DequantizingMatMul, IntegerConvolution, IntegerMatMul
from fusile.ops.views import Broadcast, Reshape
from fusile.passes.quantize.quantized_operands import behind_views, constant_of
from fusile.passes.rewriting import rewrite, rule
from fusile.targets.gpu.codegen.value import FLOAT8_TYPES
from fusile.targets.gpu.ops.narrow_products import CENTRE, CentredConvolution, CentredMatMul, Float8MatMul, NibbleMatMul

_NIBBLE = 15


def _float8_operand(at: Instruction, depth_axis: int) -> tuple[Instruction, Instruction] | None:
    """The floats behind `at`, and their scale, which must stay the same along the depth."""
    source, views = behind_views(at)
    if not isinstance(source.op, DequantizeLinear) or source.inputs[0].dtype not in FLOAT8_TYPES:
        return None
    levels, scale, *zero = source.inputs
    if levels.dims != source.dims or any((data := constant_of(x)) is None or data.any() for x in zero):
        return None
    for view in views:
        levels = view(levels)
    if scale.shape.elements == 1:
        return levels, Reshape(())(scale)
    if not views:
        return (levels, scale) if scale.shape.broadcast_to(at.dims).strides[depth_axis] == 0 else None
    if source.shape.dynamic or (scales := constant_of(scale)) is None:
        return None
    scales = np.broadcast_to(scales, all_static(source.dims))
    for view in views:
        scales = view.evaluate(scales)
    first = scales.take([0], depth_axis) if scales.size else scales
    return (levels, Literal(first)()) if scales.size and (scales == first).all() else None


@rule(MatMul)
def _fold_float8(at: Instruction) -> Instruction | None:
    if at.op != MatMul() or working_type(at.dtype) != FLOAT32:
        return None
    if not (a := _float8_operand(at.inputs[0], -1)) or not (b := _float8_operand(at.inputs[1], -2)):
        return None
    scale = Mul()(Convert(FLOAT32)(a[1]), Convert(FLOAT32)(b[1]))
    return Convert(at.dtype)(Mul()(Float8MatMul()(a[0], b[0]), scale))


def _in_bytes(product: Callable[[Instruction], Instruction], weights: Array) -> Instruction:
    """Weights that take nine bits, once their zero point is off, take two products."""
    if np.array_equal(narrow := weights.astype(INT8), weights):
        return product(Literal(narrow)())
    halves, odd = (product(Literal(part.astype(INT8))()) for part in np.divmod(weights, 2))
    return Add()(Mul()(halves, Literal(np.array(2, INT32))()), odd)


@rule(IntegerMatMul, IntegerConvolution)
def _centre(at: Instruction) -> Instruction | None:
    x, literal, *zero = at.inputs
    if isinstance(at.op, CentredMatMul | CentredConvolution) or not isinstance(literal.op, Literal):
        return None
    weights = literal.op.data
    if isinstance(at.op, IntegerMatMul):
        sums = _in_bytes(lambda part: CentredMatMul()(x, part), weights)
        return Add()(sums, Literal(CENTRE * weights.sum(0, INT32))())
    sums = _in_bytes(lambda part: CentredConvolution(**at.op.attributes)(x, part, *zero), weights)
    totals = Literal(weights.sum(tuple(range(1, weights.ndim)), INT32, keepdims=True)[:, 0])()
    return Add()(sums, Mul()(Sub()(Literal(np.array(CENTRE, INT32))(), Convert(INT32)(*zero)), totals))


def multiply_bytes(module: Module) -> None:
    """Products of two quantized operands, integers or floats, become those of the matrix units."""
    rewrite(module, [_fold_float8, _centre])


@rule(DequantizingMatMul)
def _pack(at: Instruction) -> Instruction | None:
    a, *constants = at.inputs
    if isinstance(at.op, NibbleMatMul) or not all(isinstance(x.op, Literal) for x in constants):
        return None
    levels, _, zeros = (x.op.evaluate() for x in constants)
    if int(levels.max()) - (low := int(levels.min())) > _NIBBLE or len(levels) % 2:
        narrow = levels.astype(INT8)  # narrower integers have come as int16
        fits = levels.itemsize > 1 and np.array_equal(narrow, levels)
        return at.op(a, Literal(narrow)(), *constants[1:]) if fits else None
    zeros, nibbles = zeros - low, Literal(NibbleMatMul.packed(levels - low))()
    zero = Broadcast(zeros.shape)(Literal(zeros[:1, :1])()) if np.ptp(zeros) == 0 else Literal(zeros)()
    return NibbleMatMul(**at.op.attributes)(a, nibbles, constants[1], zero)


def pack_nibbles(module: Module) -> None:
    rewrite(module, [_pack])
