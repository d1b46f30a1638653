"""Options of sessions and calls. All but the thread count concern ONNX Runtime's insides, and are only kept."""

from dataclasses import dataclass, field
from enum import IntEnum

from fusile.errors import FusileError


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class _Entries(dict[str, str]):
    def __missing__(self, key: str) -> str:
        raise FusileError(f"There is no configuration entry {key!r}.")


@dataclass(kw_only=True)
class SessionOptions:
    intra_op_num_threads: int = 0  # 0 is one for each core
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    log_severity_level: int = -1
    _entries: _Entries = field(default_factory=_Entries, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]


@dataclass(kw_only=True)
class RunOptions:
    log_severity_level: int = -1
    _entries: _Entries = field(default_factory=_Entries, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entries[key]
