"""Timing a compiled model, as a whole and kernel by kernel."""

import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusile.ir.dims import value_of
from fusile.ir.module import Instruction
from fusile.runtime.engine import Engine
from fusile.runtime.executable import Event
from fusile.tools.explain import KernelSummary, summarize_kernel
from fusile.tools.memory import MemoryUse, memory_use

PERCENTILES = (50, 90, 99)
_TRACED_RUNS = 5


@dataclass(frozen=True)
class KernelTime:
    kernel: KernelSummary
    milliseconds: float
    gflops: float


@dataclass(frozen=True)
class Performance:
    runs: int
    latency_ms: dict[str, float]
    runs_per_second: float
    memory: MemoryUse
    kernels: list[KernelTime]  # in the order in which they run


def measure(engine: Engine, feeds: Mapping[str, Any], seconds: float = 2.0, runs: int | None = None) -> Performance:
    """Runs for about `seconds`, or else exactly `runs` times, after one run to warm up."""
    engine.run(feeds)
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < (runs or 1) or (runs is None and time.perf_counter() < deadline):
        began = time.perf_counter()
        engine.run(feeds)
        times.append(time.perf_counter() - began)
    latency = {"min": min(times), **{f"p{at}": np.percentile(times, at) for at in PERCENTILES}, "max": max(times)}

    samples: dict[Instruction, list[float]] = defaultdict(list)
    sizes: dict[str, int] = {}

    def record(event: Event) -> None:
        samples[event.instruction].append(event.seconds)
        sizes.update(event.sizes)

    for _ in range(min(_TRACED_RUNS, len(times))):
        executable = engine._trace(feeds, record)
    kernels = []
    for at, taken in samples.items():
        median, flops = float(np.median(taken)), value_of(at.op.flops(at.shape, *at.input_shapes), sizes)
        kernels.append(KernelTime(summarize_kernel(at, sizes), median * 1e3, flops / median / 1e9))
    milliseconds = {name: float(value) * 1e3 for name, value in latency.items()}
    return Performance(len(times), milliseconds, len(times) / sum(times), memory_use(executable.module, sizes), kernels)
