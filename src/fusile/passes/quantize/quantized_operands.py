"""Recognizing the quantized operands of a product, however they are spelled."""

from dataclasses import dataclass

import numpy as np

from fusile.ir.builtins import Literal
from fusile.ir.dims import all_static
from fusile.ir.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, Array, DType, is_float, is_integer
from fusile.ir.evaluate import evaluate_constant
from fusile.ir.module import Instruction
from fusile.ops.pointwise import Add, Convert, Sub
from fusile.ops.quantize import DequantizeLinear
from fusile.ops.views import Reshape, Transpose

_BYTE = 255  # the greatest difference of two bytes
_SIGN_SHIFT = 128  # from int8 to uint8


def is_narrow(dtype: DType) -> bool:
    """Whether it is an integer of at most 8 bits."""
    return is_integer(dtype) and dtype.itemsize == 1


def constant_of(at: Instruction) -> Array | None:
    """The value of a literal, or of views and conversions of one."""
    source = at
    while len(source.inputs) == 1:
        [source] = source.inputs
    data: Array | None = evaluate_constant(at) if isinstance(source.op, Literal) else None
    return data


def behind_views(at: Instruction) -> tuple[Instruction, list[Reshape | Transpose]]:
    """What `at` shows, and the views that lead from there to `at`. A widening to float32 changes no value either."""
    views: list[Reshape | Transpose] = []
    while True:
        if isinstance(at.op, Reshape | Transpose):
            views.insert(0, at.op)
        elif at.op != Convert(FLOAT32) or not is_float(at.inputs[0].dtype) or at.inputs[0].dtype.itemsize > 4:
            return at, views
        [at] = at.inputs


def _centred(at: Instruction) -> tuple[Instruction, Instruction | None] | None:
    """For narrow integers that are widened to int32, perhaps less a zero point that is as narrow: those two."""
    terms = at.inputs if isinstance(at.op, Sub) else (at,)
    if terms[0].op != Convert(INT32) or not is_narrow((x := terms[0].inputs[0]).dtype) or x.dims != at.dims:
        return None
    if len(terms) == 1:
        return x, None
    zero = terms[1]
    if zero.op == Convert(INT32) and zero.inputs[0].dtype == x.dtype:
        return x, zero.inputs[0]
    if (data := constant_of(zero)) is not None and np.array_equal(data.astype(x.dtype), data):
        return x, Literal(data.astype(x.dtype))()
    return None


def _parts(at: Instruction) -> tuple[Instruction, Instruction | None, Instruction | None] | None:
    """The integers, the scale and the zero point that `at` is made of."""
    if isinstance(at.op, DequantizeLinear):
        x, scale, *zero = at.inputs
        fits = is_narrow(x.dtype) and x.dims == at.dims and all(each.dtype == x.dtype for each in zero)
        return (x, scale, zero[0] if zero else None) if fits else None
    found = _centred(at)
    return found and (found[0], None, found[1])


@dataclass(frozen=True)
class Activations:
    """`(levels - zero) * scale`. The levels and the zero point are uint8, and a product of integers has no scale."""

    levels: Instruction
    zero: Instruction
    scale: Instruction | None

    @staticmethod
    def behind(at: Instruction, by_rows: bool) -> "Activations | None":
        """There must be one scale and zero point in all, or with `by_rows`, one for each row."""
        source, views = behind_views(at)
        if not (parts := _parts(source)) or parts[0].dtype not in (INT8, UINT8):
            return None
        levels, scale, zero = parts
        zero = zero or Literal(np.zeros((), levels.dtype))()
        if any(x.shape.elements != 1 and (views or not by_rows or x.dims[-1] != 1) for x in (zero, scale or zero)):
            return None
        levels = unsigned(levels)
        for view in views:
            levels = view(levels)
        return Activations(levels, _bare(unsigned(zero)), scale and _bare(Convert(FLOAT32)(scale)))


def _bare(x: Instruction) -> Instruction:
    return Reshape(())(x) if x.shape.elements == 1 else x


def unsigned(x: Instruction) -> Instruction:
    """Bytes as uint8. Signed ones move up by 128, which keeps their differences."""
    if x.dtype == UINT8:
        return x
    if isinstance(x.op, Reshape | Transpose):
        return x.reading(unsigned(*x.inputs))
    return Add()(Convert(UINT8)(x), Literal(np.array(_SIGN_SHIFT, UINT8))())


@dataclass(frozen=True)
class Weights:
    """`(levels - zeros) * scales`, as three arrays of one shape."""

    levels: Array
    zeros: Array
    scales: Array

    @staticmethod
    def behind(at: Instruction) -> "Weights | None":
        source, views = behind_views(at)
        if at.shape.dynamic or source.shape.dynamic or at.shape.elements == 0:
            return None
        if parts := _parts(source):
            levels, scales, zeros = (
                np.array(default) if part is None else constant_of(part)
                for part, default in zip(parts, (0, 1, 0), strict=True)
            )
        elif source.dtype == INT32 and (levels := constant_of(source)) is not None:
            scales, zeros = np.array(1), np.array(0)  # the importer centres small weights at once
            levels = levels if levels.min() >= -_BYTE and levels.max() <= _BYTE else None
        else:
            return None
        if levels is None or scales is None or zeros is None or not np.isfinite(scales.astype(FLOAT32)).all():
            return None
        arrays = [levels if levels.dtype in (INT8, UINT8) else levels.astype(INT16)]
        arrays += [zeros.astype(INT16), scales.astype(FLOAT32)]
        arrays = [np.broadcast_to(array, all_static(source.dims)) for array in arrays]
        for view in views:
            arrays = [view.evaluate(array) for array in arrays]
        return Weights(*arrays)

    @property
    def centred(self) -> Array:
        return np.asarray(self.levels - self.zeros, INT16)


def run_length(*arrays: Array) -> int:
    """The greatest n for which each of these arrays repeats its rows n times. The last run may be shorter."""
    changes = np.zeros(len(arrays[0]), bool)
    for array in arrays:
        if array.strides[0]:
            changes[1:] |= (array[1:] != array[:-1]).any(axis=tuple(range(1, array.ndim)))
    return int(np.gcd.reduce(np.flatnonzero(changes))) or len(changes)
