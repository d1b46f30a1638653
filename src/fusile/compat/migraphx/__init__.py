"""MIGraphX's Python module. Its classes keep their lower-case names."""

from fusile.compat.migraphx._argument import argument, create_argument, fill_argument, generate_argument
from fusile.compat.migraphx._gpu import allocate_gpu, argument_from_pointer, from_gpu, gpu_sync, to_gpu
from fusile.compat.migraphx._macros import macro
from fusile.compat.migraphx._module import instruction_ref, module
from fusile.compat.migraphx._operators import op
from fusile.compat.migraphx._parsing import get_onnx_operators, parse_onnx, parse_onnx_buffer
from fusile.compat.migraphx._program import get_target, load, load_buffer, program, save, save_buffer, target
from fusile.compat.migraphx._quantizing import autocast_fp8, quantize_bf16, quantize_fp8, quantize_fp16, quantize_int8
from fusile.compat.migraphx._shape import shape

__all__ = [
    "allocate_gpu",
    "argument",
    "argument_from_pointer",
    "autocast_fp8",
    "create_argument",
    "fill_argument",
    "from_gpu",
    "generate_argument",
    "get_onnx_operators",
    "get_target",
    "gpu_sync",
    "instruction_ref",
    "load",
    "load_buffer",
    "macro",
    "module",
    "op",
    "parse_onnx",
    "parse_onnx_buffer",
    "program",
    "quantize_bf16",
    "quantize_fp8",
    "quantize_fp16",
    "quantize_int8",
    "save",
    "save_buffer",
    "shape",
    "target",
    "to_gpu",
]

__version__ = "2.16.0"  # the release whose interface this follows
