"""Execution providers, which are targets here."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fusile.compat.onnxruntime.capi import onnxruntime_pybind11_state as state
from fusile.errors import FusileError
from fusile.targets import Options, find_target

Provider = str | tuple[str, Mapping[str, Any]]

CPU = "CPUExecutionProvider"
_TARGET_OF = {
    **{f"{name}ExecutionProvider": "gpu" for name in ("CUDA", "Tensorrt", "ROCM", "MIGraphX")},
    CPU: "cpu",
}
_PRECISIONS = {"_fp16_enable": "fp16", "_bf16_enable": "bf16", "use_tf32": "tf32"}


class Choice(NamedTuple):
    name: str
    target: str
    precision: str | None = None


def get_all_providers() -> list[str]:
    return list(_TARGET_OF)


def get_available_providers() -> list[str]:
    """Applications take the best of these unasked, so the GPU is left to those that name a provider for it."""
    return [CPU]


def get_device() -> str:
    return "CPU"


def first_usable(providers: Sequence[Provider], options: Sequence[Mapping[str, Any]]) -> Choice:
    """As in ONNX Runtime, one that cannot run here costs a warning, and the CPU is the last resort."""
    for provider, separate in zip(providers, itertools.chain(options, itertools.repeat({})), strict=False):
        name, own = (provider, separate) if isinstance(provider, str) else provider
        try:
            if name not in _TARGET_OF:
                raise FusileError(f"Fusile has {get_all_providers()}.")
            find_target(_TARGET_OF[name], Options())
        except FusileError as error:
            warnings.warn(f"Skipping the provider {name!r}: {error}", stacklevel=3)
        else:
            return Choice(name, _TARGET_OF[name], None if name == CPU else _precision(name, own))
    return Choice(CPU, "cpu")


def _precision(provider: str, options: Mapping[str, Any]) -> str | None:
    """What a GPU provider's options ask for. They are refused if they would change results in any other way."""
    asked = [key for key, value in options.items() if str(value).lower() not in ("0", "false", "")]
    if refused := [key for key in asked if key == "device_id" or key.endswith(("_int8_enable", "_fp8_enable"))]:
        raise state.NotImplemented(f"Fusile cannot honour {refused[0]}={options[refused[0]]} of {provider}.")
    return next((precision for ending, precision in _PRECISIONS.items() for key in asked if key.endswith(ending)), None)
