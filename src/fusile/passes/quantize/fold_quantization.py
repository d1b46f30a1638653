"""Making products read quantized operands as they are, instead of their dequantized values."""

import numpy as np

from fusile.ir.builtins import Literal
from fusile.ir.dims import at_most
from fusile.ir.dtypes import FLOAT32, INT8, INT32, INT64, UINT8, Array, working_type
from fusile.ir.module import Instruction, Module
from fusile.ops.indexing import Gather
from fusile.ops.matmul import MatMul
from fusile.ops.pointwise import Convert, Mul, Sub
from fusile.ops.quantize import DequantizeLinear, QuantizeLinear, RoundInBlocks
from fusile.ops.quantized_products import DequantizingMatMul, IntegerConvolution, IntegerMatMul
from fusile.ops.views import Reshape, Transpose
from fusile.ops.window import Convolution, MaxPool
from fusile.passes.quantize.quantized_operands import (
    Activations,
    Weights,
    behind_views,
    constant_of,
    is_narrow,
    run_length,
    unsigned,
)
from fusile.passes.rewriting import rewrite, rule

LEAST_GROUP = 8  # with fewer weights for each scale, little memory is saved
_BLOCKS = 8, 16, 32, 64, 128, 256  # that fill whole words of nibbles, and whose sums float32 holds exactly
_SAFE_SCALES = 1e-30, 1e30  # that take any byte to a normal float32


@rule(DequantizeLinear)
def prefer_unsigned(at: Instruction) -> Instruction | None:
    """Products read uint8. If the other readers do too, the producer need not store both."""
    levels, scale, *zero = at.inputs
    if any(x.dtype != INT8 for x in (levels, *zero)) or not isinstance(
        behind_views(levels)[0].op, QuantizeLinear | MaxPool
    ):
        return None
    return at.op(unsigned(levels), scale, unsigned(zero[0] if zero else Literal(np.zeros((), INT8))()))


def _uniform(at: Instruction) -> tuple[float, float] | None:
    """The one scale and zero point of a quantize or dequantize operator, if they are constant and unremarkable."""
    x, scale, *zero = at.inputs
    if scale.dtype != FLOAT32 or x.dims != at.dims or any(each.shape.elements != 1 for each in (scale, *zero)):
        return None
    values = [data.item() for each in (scale, *zero) if (data := constant_of(each)) is not None]
    if len(values) <= len(zero) or not _SAFE_SCALES[0] < values[0] < _SAFE_SCALES[1]:
        return None
    return values[0], values[1] if zero else 0


@rule(Reshape, Transpose, MaxPool)
def dequantize_last(at: Instruction) -> Instruction | None:
    """Moving and choosing elements is cheaper on bytes."""
    [x] = at.inputs
    if not isinstance(x.op, DequantizeLinear) or x.inputs[0].dtype not in (INT8, UINT8) or not _uniform(x):
        return None
    if isinstance(op := at.op, MaxPool):  # a window that holds only padding gives -inf, which no byte stands for
        pads = zip(op.pads, op.window * 2, strict=True)
        if set(op.dilations) != {1} or not all(at_most(pad + 1, taps) for pad, taps in pads):
            return None
    levels, *parameters = x.inputs
    return x.reading(at.reading(levels), *map(Reshape(()), parameters))


@rule(QuantizeLinear)
def drop_round_trip(at: Instruction) -> Instruction | None:
    x = at.inputs[0]
    if not isinstance(x.op, DequantizeLinear) or x.inputs[0].dtype != at.dtype or not is_narrow(at.dtype):
        return None
    return x.inputs[0] if (parameters := _uniform(at)) and parameters == _uniform(x) else None


@rule(Gather)
def gather_narrow_rows(at: Instruction) -> Instruction | None:
    """Only the rows that are picked from a table get dequantized."""
    table, indices = at.inputs
    source = table.inputs[0] if isinstance(table.op, Reshape) else table
    if at.op != Gather(0) or not isinstance(source.op, DequantizeLinear) or source.dims[:1] != table.dims[:1]:
        return None
    if source.inputs[0].dims != source.dims or not is_narrow(source.inputs[0].dtype):
        return None

    def rows(x: Instruction) -> Instruction:
        x = Convert(INT8)(x) if is_narrow(x.dtype) and x.dtype != UINT8 else x
        if x.shape.rank < source.shape.rank:
            return x
        return Reshape(x.dims[1:])(x) if x.dims[0] == 1 != table.dims[0] else at.op(x, indices)

    return Reshape(at.dims)(source.reading(*map(rows, source.inputs)))


def _scaled(sums: Instruction, x: Activations, scales: Array) -> Instruction:
    if x.scale is None:
        return sums
    return Mul()(Convert(FLOAT32)(sums), Mul()(x.scale, Literal(np.ascontiguousarray(scales))()))


def _sums_fit(weights: Array, axes: tuple[int, ...]) -> bool:
    return int(np.abs(weights).sum(axes, INT64).max()) * np.iinfo(UINT8).max <= np.iinfo(INT32).max


@rule(MatMul)
def fold_matmul(at: Instruction) -> Instruction | None:
    a, b = at.inputs[:2]
    if at.op != MatMul() or working_type(at.dtype) not in (FLOAT32, INT32) or b.shape.rank != 2:
        return None
    if not isinstance(a.dims[-1], int) or not (w := Weights.behind(b)):
        return None
    x = Activations.behind(a, by_rows=True)
    if x and run_length(w.scales) == len(w.scales) and _sums_fit(centred := w.centred, (0,)):
        excess = Mul()(Convert(INT32)(x.zero), Literal(centred.sum(0, INT32))())
        sums = Sub()(IntegerMatMul()(x.levels, Literal(centred)()), excess)
        return Convert(at.dtype)(_scaled(sums, x, w.scales[0]))
    if at.dtype == INT32 or (group := run_length(w.scales, w.zeros)) < LEAST_GROUP:
        return None
    scales, zeros = (Literal(each[::group].copy())() for each in (w.scales, w.zeros))
    block = a.op.block if isinstance(a.op, RoundInBlocks) else 0
    if block in _BLOCKS and (group % block == 0 or group == len(w.levels)):
        return DequantizingMatMul(group=group, block=block)(*a.inputs, Literal(w.levels)(), scales, zeros)
    return DequantizingMatMul(group=group)(a, Literal(w.levels)(), scales, zeros)


@rule(Convolution)
def fold_convolution(at: Instruction) -> Instruction | None:
    if type(at.op) is not Convolution or at.dtype not in (FLOAT32, INT32) or not isinstance(at.inputs[0].dims[1], int):
        return None
    if not (x := Activations.behind(at.inputs[0], by_rows=False)) or not (w := Weights.behind(at.inputs[1])):
        return None
    by_filter, depth_axes = w.scales.reshape(len(w.scales), -1).T, tuple(range(1, at.shape.rank))
    if run_length(by_filter) != len(by_filter) or not _sums_fit(centred := w.centred, depth_axes):
        return None
    sums = IntegerConvolution(**at.op.attributes)(x.levels, Literal(centred)(), x.zero)
    return _scaled(sums, x, np.expand_dims(by_filter[0], depth_axes[:-1]))


def fold_quantization(module: Module) -> None:
    """Products with constant quantized weights become those of `ops/quantized_products.py`.

    Scales and zero points become pointwise arithmetic on the sums, which `fuse` then puts in the epilogue.
    """
    rewrite(module, [dequantize_last, drop_round_trip, gather_narrow_rows])
    rewrite(module, [prefer_unsigned, fold_matmul, fold_convolution])
