"""The part of ONNX Runtime's Python interface that applications call."""

from fusile.compat.onnxruntime import capi
from fusile.compat.onnxruntime._options import ExecutionMode, GraphOptimizationLevel, RunOptions, SessionOptions
from fusile.compat.onnxruntime._providers import get_available_providers, get_device
from fusile.compat.onnxruntime._session import InferenceSession, ModelMetadata, NodeArg

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "capi",
    "disable_telemetry_events",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
]

__version__ = "1.32.0"  # the release whose interface this follows; applications compare it


def disable_telemetry_events() -> None:
    """Fusile sends none."""


def set_default_logger_severity(severity: int) -> None:
    """Fusile keeps no log."""
