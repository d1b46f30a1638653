"""The part of ONNX Runtime's Python interface that applications call."""

from fusile.compat.onnxruntime import capi
from fusile.compat.onnxruntime._binding import IOBinding
from fusile.compat.onnxruntime._description import ModelMetadata, NodeArg
from fusile.compat.onnxruntime._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from fusile.compat.onnxruntime._providers import get_all_providers, get_available_providers, get_device
from fusile.compat.onnxruntime._session import InferenceSession
from fusile.compat.onnxruntime._values import OrtValue
from fusile.ops.random import seed_process

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "capi",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]

__version__ = "1.32.0"  # the release whose interface this follows; applications compare it


def get_version_string() -> str:
    return __version__


def set_seed(seed: int) -> None:
    seed_process(seed)


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """A target loads its libraries by itself."""


def disable_telemetry_events() -> None:
    """Fusile sends none."""


def set_default_logger_severity(severity: int) -> None:
    """Fusile's log is set up with `logging`."""


enable_telemetry_events = disable_telemetry_events
set_default_logger_verbosity = set_default_logger_severity
