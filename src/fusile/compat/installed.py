"""Where the real ONNX Runtime is, while Fusile stands in for it."""

import importlib.machinery
import sys
from pathlib import Path

SHADOW = Path(__file__).with_name("shadow")


def onnxruntime_folders() -> list[Path]:
    """Its package's `__path__`, or nothing if it is not installed. Nothing of it is imported."""
    spec = importlib.machinery.PathFinder.find_spec("onnxruntime", [at for at in sys.path if Path(at) != SHADOW])
    return list(map(Path, spec.submodule_search_locations or ())) if spec else []
