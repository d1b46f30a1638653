"""What ONNX Runtime's quantizers import of its native code: routines that round weights, and run no model."""

import importlib.machinery
import importlib.util
from functools import cache
from types import ModuleType
from typing import Any

from fusile.compat import installed
from fusile.compat.onnxruntime.capi import onnxruntime_pybind11_state


@cache
def _native() -> ModuleType:
    """Under a name of its own, since Fusile's module has taken the usual one."""
    folders = [str(folder / "capi") for folder in installed.onnxruntime_folders()]
    spec = importlib.machinery.PathFinder.find_spec("_installed.onnxruntime_pybind11_state", folders)
    if not (spec and spec.loader):
        raise ImportError("ONNX Runtime's quantizers need `pip install onnxruntime`.")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def __getattr__(name: str) -> Any:
    return getattr(_native() if name.startswith("quantize_") else onnxruntime_pybind11_state, name)
