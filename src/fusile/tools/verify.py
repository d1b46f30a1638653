"""Holding a target's results against an oracle's."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dtypes import FLOAT32, is_float

TOLERANCE = 1e-4
NARROW_FLOAT_TOLERANCE = 2e-2


@dataclass(frozen=True)
class Comparison:
    name: str
    error: float | None  # None if the types, the shapes or the places of NaN and infinity differ
    agrees: bool


_SAFE_NORMS = 1e-12, 1e18


def relative_error(actual: Any, expected: Any) -> float:
    """|actual - expected| / |expected| for floats, and the share of unequal elements for other types."""
    if isinstance(expected, list | tuple):
        alike = isinstance(actual, list | tuple) and len(actual) == len(expected)
        return max(map(relative_error, actual, expected), default=0.0) if alike else math.inf
    if isinstance(expected, dict):
        alike = isinstance(actual, dict) and actual.keys() == expected.keys()
        return (
            relative_error(np.array([actual[key] for key in expected]), np.array([*expected.values()]))
            if alike
            else math.inf
        )
    if actual is None or expected is None:
        return 0.0 if actual is expected else math.inf
    actual, expected = np.asarray(actual), np.asarray(expected)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    if not is_float(expected.dtype):
        return float(np.count_nonzero(actual != expected)) / max(expected.size, 1)
    if expected.dtype == FLOAT32:  # much quicker, where float32 has room for the squares
        with np.errstate(all="ignore"):
            miss, size = float(np.linalg.norm(actual - expected)), float(np.linalg.norm(expected))
        if all(_SAFE_NORMS[0] < norm < _SAFE_NORMS[1] for norm in (miss, size)):
            return miss / size
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected) & np.isfinite(actual)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    scale = np.abs(expected[finite]).max(initial=0) or 1  # keeps the squares in range
    actual, expected = actual[finite] / scale, expected[finite] / scale
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1))


def compare(name: str, actual: Any, expected: Any, tolerance: float | None = None) -> Comparison:
    """Integers must be equal. The default tolerance of floats depends on their width."""
    dtype = getattr(expected, "dtype", None)
    if dtype is not None and not is_float(dtype):
        tolerance = 0
    elif tolerance is None:
        tolerance = NARROW_FLOAT_TOLERANCE if dtype is not None and dtype.itemsize < 4 else TOLERANCE
    error = relative_error(actual, expected)
    return Comparison(name, error if math.isfinite(error) else None, error <= tolerance)


def run_onnxruntime(path: Path, feeds: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
    """Any of the model's tensors, from ONNX Runtime with its optimizations off."""
    import onnx

    from fusile.frontends.onnx.files import load_whole_model

    try:
        import onnxruntime
    except ImportError:
        raise FusileError("Comparing with ONNX Runtime needs `pip install onnxruntime`.") from None
    if onnxruntime.__name__ != "onnxruntime":
        raise FusileError("Fusile stands in for ONNX Runtime in this process, so it would be compared with itself.")

    model = load_whole_model(path)
    declared = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs if name not in declared)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return list(session.run(list(outputs), dict(feeds)))
    except Exception as error:  # its exceptions share no narrower base
        raise FusileError(f"ONNX Runtime cannot run this model: {' '.join(str(error).split())}") from None
