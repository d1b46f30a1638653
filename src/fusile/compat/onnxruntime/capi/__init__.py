"""ONNX Runtime's native package, from which applications import its exceptions."""

from fusile.compat.onnxruntime.capi import onnxruntime_pybind11_state

__all__ = ["onnxruntime_pybind11_state"]
