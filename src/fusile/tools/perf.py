"""Timing a compiled model, as a whole and kernel by kernel."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np

from fusile.ir.dims import Size, product, value_of
from fusile.ir.module import Instruction, Module
from fusile.ops.control import nested
from fusile.ops.fused import Fused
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
    launches: int = 1  # in one run; the other figures are their sums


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
    """Each kernel's median time in a run, when it is launched on its own."""
    samples: dict[Instruction, list[float]] = defaultdict(list)
    for _ in range(runs):
        events: list[Event] = []
        module = engine._trace(feeds, events.append).module
        launches: dict[Instruction, list[Event]] = defaultdict(list)
        for event in events:
            launches[event.instruction].append(event)
        for at, own in launches.items():
            samples[at].append(sum(event.seconds for event in own))
    kernels = {at: _timed(launches[at], median(samples[at]), limits) for at in nested(module) if at in launches}
    return Trace(module, {name: size for event in events for name, size in event.sizes.items()}, kernels)


def _timed(launches: Sequence[Event], seconds: float, limits: Limits | None) -> KernelTime:
    at = launches[-1].instruction
    formulas = at.op.flops(at.shape, *at.input_shapes), _bytes_moved(at)
    flops, moved = (sum(value_of(formula, event.sizes) for event in launches) for formula in formulas)
    limit = limits.seconds_for(flops, moved) * 1e3 if limits else None
    summary = summarize_kernel(at, launches[-1].sizes)
    return KernelTime(summary, seconds * 1e3, flops / seconds / 1e9, limit, flops, moved, len(launches))


def _bytes_moved(at: Instruction) -> Size:
    """Each operand read once and the result written once. Of a table, only what is picked is read."""
    operands, op = operands_of(at), unwrapped(at.op)
    touched = [at, at, *operands[1:]] if isinstance(op, Gather) else [*results_of(at), *operands]
    if isinstance(op, Fused):
        inner = dict(zip(op.body.parameters.values(), operands, strict=True))
        picked = [x for x in op.body if isinstance(x.op, Gather)]
        tables = {inner[x.inputs[0]] for x in picked}
        touched = [*(x for x in touched if x not in tables), *picked]
    counts = (product(dim for dim, stride in zip(x.dims, x.shape.strides, strict=True) if stride != 0) for x in touched)
    return sum(count * x.dtype.itemsize for count, x in zip(counts, touched, strict=True))
