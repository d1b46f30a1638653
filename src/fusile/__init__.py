"""Fusile compiles an ONNX model, or a program built in Python, into fused machine code."""

import importlib
from typing import TYPE_CHECKING

from fusile.api import compile, load, parse_onnx
from fusile.errors import FusileError
from fusile.ir.dims import Dim
from fusile.ir.op import make_op
from fusile.ir.program import Program
from fusile.ir.shape import Shape
from fusile.ops.custom import CustomOp, register_op
from fusile.runtime.engine import Engine

if TYPE_CHECKING:
    from fusile import passes
    from fusile.tools.export import export
    from fusile.tools.quantize import quantize

__all__ = [
    "CustomOp",
    "Dim",
    "Engine",
    "FusileError",
    "Program",
    "Shape",
    "compile",
    "export",
    "load",
    "make_op",
    "parse_onnx",
    "passes",
    "quantize",
    "register_op",
]


def __getattr__(name: str) -> object:
    """A process that only runs compiled models need not import the passes or the tools."""
    if name == "passes":
        return importlib.import_module("fusile.passes")
    if name in ("export", "quantize"):
        return getattr(importlib.import_module(f"fusile.tools.{name}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
