"""Timing a compiled model, as a whole and kernel by kernel."""

import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusile.ir.dims import product, value_of
from fusile.ir.module import Instruction, Module
from fusile.ops.indexing import Gather
from fusile.ops.memory import operands_of, results_of, unwrapped
from fusile.runtime.engine import Engine
from fusile.runtime.executable import Event
from fusile.targets import Limits
from fusile.tools.explain import KernelSummary, summarize_kernel
from fusile.tools.memory import MemoryUse, memory_use

PERCENTILES = (50, 90, 99)
_TRACED_RUNS = 5


@dataclass(frozen=True)
class KernelTime:
    kernel: KernelSummary
    milliseconds: float
    gflops: float
    limit_ms: float | None  # its operations at the peak rate or its bytes at the bandwidth, whichever takes longer
    flops: int
    bytes_moved: int


@dataclass(frozen=True)
class Performance:
    runs: int
    latency_ms: dict[str, float]
    runs_per_second: float
    memory: MemoryUse
    limits: Limits | None
    kernels: list[KernelTime]  # in the order in which they run


@dataclass(frozen=True)
class Trace:
    module: Module  # as the passes left it
    sizes: dict[str, int]
    kernels: dict[Instruction, KernelTime]  # in the order in which they run


def measure(
    engine: Engine,
    feeds: Mapping[str, Any],
    seconds: float = 2.0,
    runs: int | None = None,
    limits: Limits | None = None,
) -> Performance:
    times = time_runs(engine, feeds, seconds, runs)
    latency = {"min": min(times), **{f"p{at}": np.percentile(times, at) for at in PERCENTILES}, "max": max(times)}
    milliseconds = {name: float(value) * 1e3 for name, value in latency.items()}
    trace = trace_kernels(engine, feeds, limits, min(_TRACED_RUNS, len(times)))
    memory = memory_use(trace.module, trace.sizes)
    return Performance(len(times), milliseconds, len(times) / sum(times), memory, limits, list(trace.kernels.values()))


def time_runs(engine: Engine, feeds: Mapping[str, Any], seconds: float, runs: int | None = None) -> list[float]:
    """Runs for about `seconds`, or else exactly `runs` times, after one run to warm up."""
    engine.run(feeds)
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < (runs or 1) or (runs is None and time.perf_counter() < deadline):
        began = time.perf_counter()
        engine.run(feeds)
        times.append(time.perf_counter() - began)
    return times


def trace_kernels(engine: Engine, feeds: Mapping[str, Any], limits: Limits | None, runs: int = _TRACED_RUNS) -> Trace:
    """Each kernel's median time, when it runs on its own."""
    samples: dict[Instruction, list[float]] = defaultdict(list)
    sizes: dict[str, int] = {}

    def record(event: Event) -> None:
        samples[event.instruction].append(event.seconds)
        sizes.update(event.sizes)

    for _ in range(runs):
        executable = engine._trace(feeds, record)
    kernels = {}
    for at, taken in samples.items():
        median, flops = float(np.median(taken)), value_of(at.op.flops(at.shape, *at.input_shapes), sizes)
        moved = _bytes_moved(at, sizes)
        limit = limits.seconds_for(flops, moved) * 1e3 if limits else None
        kernels[at] = KernelTime(summarize_kernel(at, sizes), median * 1e3, flops / median / 1e9, limit, flops, moved)
    return Trace(executable.module, sizes, kernels)


def _bytes_moved(at: Instruction, sizes: Mapping[str, int]) -> int:
    """Each operand read once and the result written once. Of a table, only what is picked is read."""
    operands = operands_of(at)
    touched = [at, at, *operands[1:]] if isinstance(unwrapped(at.op), Gather) else [*results_of(at), *operands]
    counts = (product(dim for dim, stride in zip(x.dims, x.shape.strides, strict=True) if stride != 0) for x in touched)
    return sum(value_of(count, sizes) * x.dtype.itemsize for count, x in zip(counts, touched, strict=True))
