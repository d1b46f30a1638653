"""Execution providers, which are targets here."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from fusile.errors import FusileError
from fusile.targets import Options, find_target

Provider = str | tuple[str, Mapping[str, Any]]

CPU = "CPUExecutionProvider"
TARGET_OF = {
    CPU: "cpu",
    **{f"{name}ExecutionProvider": "gpu" for name in ("CUDA", "Tensorrt", "ROCM", "MIGraphX")},
}


def get_available_providers() -> list[str]:
    """Applications take the best of these unasked, so the GPU is left to those that name a provider for it."""
    return [CPU]


def get_device() -> str:
    return "CPU"


def first_usable(providers: Sequence[Provider]) -> str:
    """As in ONNX Runtime, one that cannot run here costs a warning, and the CPU is the last resort."""
    for provider in providers:
        name = provider if isinstance(provider, str) else provider[0]
        try:
            if name not in TARGET_OF:
                raise FusileError(f"Fusile has {list(TARGET_OF)}.")
            find_target(TARGET_OF[name], Options())
        except FusileError as error:
            warnings.warn(f"Skipping the provider {name!r}: {error}", stacklevel=3)
        else:
            return name
    return CPU
