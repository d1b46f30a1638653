"""Quantizing a program in place."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from fusile.compat.migraphx._program import program, target, target_name
from fusile.errors import FusileError
from fusile.ir.builtins import Parameter
from fusile.ir.dtypes import FLOAT32, DType, is_float
from fusile.ir.program import Program
from fusile.ir.shape import Shape
from fusile.ops.pointwise import Convert
from fusile.tools.quantize import quantize

Calibration = Iterable[Mapping[str, Any]]

_OPERATORS = {"dot": "matmul", "convolution": "convolution"}


def quantize_fp16(prog: program, ins_names: Collection[str] = ("all",)) -> None:
    _quantize(prog, "fp16", ins_names)


def quantize_bf16(prog: program, ins_names: Collection[str] = ("all",)) -> None:
    _quantize(prog, "bf16", ins_names)


def quantize_int8(
    prog: program, t: target, calibration: Calibration = (), ins_names: Collection[str] = ("dot", "convolution")
) -> None:
    """Without calibration data, each call measures its own ranges."""
    if unknown := sorted(set(ins_names) - _OPERATORS.keys()):
        raise FusileError(f"Only {list(_OPERATORS)} can be quantized to int8, not {unknown}.")
    samples = [prog._feeds(sample) for sample in calibration] or None
    _quantize(prog, "int8" if samples else "int8-dynamic", ins_names, calibration=samples, target=target_name(t))


def quantize_fp8(prog: program, t: target, calibration: Calibration = ()) -> None:
    samples = [prog._feeds(sample) for sample in calibration] or None
    _quantize(prog, "fp8", _OPERATORS, calibration=samples, target=target_name(t))


def autocast_fp8(prog: program) -> None:
    """Makes the fp8 parameters and results float, so that a caller needs no fp8 arrays."""
    main = prog._native.main.copy()
    ending = main.seal()
    for name, narrow in list(main.parameters.items()):
        if _is_fp8(narrow.dtype):
            wide = Parameter(name, Shape(FLOAT32, narrow.dims, narrow.shape.strides))()
            main.substitute(narrow, Convert(narrow.dtype)(wide))
            main.remove(narrow)
    main.set_inputs(ending, [main.insert(Convert(FLOAT32)(x)) if _is_fp8(x.dtype) else x for x in ending.inputs])
    prog._become(Program(main))


def _is_fp8(dtype: DType) -> bool:
    return is_float(dtype) and dtype.itemsize == 1


def _quantize(prog: program, mode: str, names: Collection[str], **options: Any) -> None:
    """Operators other than products and convolutions stay in float32, even if they are named."""
    operators = [own for name, own in _OPERATORS.items() if name in names or "all" in names]
    prog._become(quantize(prog._native, mode, operators=operators, progress=False, **options))
