"""Options of sessions and calls.

One that would change a result or write a file is honoured or refused. The rest concern ONNX Runtime's insides, and are
only kept.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NoReturn

from fusile.compat.onnxruntime.capi import onnxruntime_pybind11_state as state
from fusile.errors import FusileError
from fusile.runtime.cancelling import Watch, watched

_ONLY_AT_DEFAULT = {
    "ep.context_enable": "0",
    "optimization.enable_gelu_approximation": "0",
    "session.collect_node_memory_stats_to_file": "",
    "session.debug_layout_transformation": "0",
    "session.optimized_model_external_initializers_file_name": "",
    "session.save_model_format": "ONNX",
    "session.set_denormal_as_zero": "0",
}


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def _refused(what: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: object, **named: object) -> NoReturn:
        raise state.NotImplemented(f"Fusile cannot {what}.")

    return refuse


class _Entries(dict[str, str]):
    def __missing__(self, key: str) -> str:
        raise FusileError(f"There is no configuration entry {key!r}.")


@dataclass(kw_only=True, slots=True)
class SessionOptions:
    intra_op_num_threads: int = 0  # 0 is one for each core
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str | os.PathLike[str] = ""
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: _Entries = field(default_factory=_Entries, init=False, repr=False)
    _sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False)

    add_initializer = add_external_initializers = add_external_initializers_from_files_in_memory = _refused(
        "take a model's weights from its options. Feed them, if the model lists them as inputs"
    )
    add_free_dimension_override_by_denotation = _refused("find a dimension by its denotation. Override it by its name")
    register_custom_ops_library = _refused("load a library of operators. Write them with `fusile.register_op`")

    def add_free_dimension_override_by_name(self, dim_name: str, dim_value: int) -> None:
        self._sizes[dim_name] = dim_value

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]

    def _check(self) -> None:
        if (path := os.fspath(self.optimized_model_filepath)).endswith(".ort"):
            raise state.NotImplemented(f"Fusile cannot write ONNX Runtime's own format to {path!r}.")
        for key, default in _ONLY_AT_DEFAULT.items():
            if self._entries.get(key, default) != default:
                raise state.NotImplemented(f"Fusile cannot honour the configuration entry {key}={self._entries[key]}.")


@dataclass(kw_only=True, slots=True)
class RunOptions:
    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: _Entries = field(default_factory=_Entries, init=False, repr=False)
    _calls: set[Watch] = field(default_factory=set, init=False, repr=False, compare=False)  # that are under way

    add_active_adapter = _refused("apply a LoRA adapter. Feed its weights, which the model lists as inputs")

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entries[key]

    def __setattr__(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)
        if name == "terminate" and value:
            for watch in list(getattr(self, "_calls", ())):  # `__init__` sets that later
                watch.alert()

    def _heeded(self) -> AbstractContextManager[None]:
        return watched(self._check, self._calls)

    def _check(self) -> None:
        if self.terminate:
            raise state.Fail("The call was stopped, because its `terminate` flag is set.")
