"""One self-contained page about a compiled model. The modules here place things; the template draws them."""

import base64
import hashlib
import statistics
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from fusile.errors import FusileError, printable
from fusile.runtime.engine import Engine
from fusile.targets import Limits
from fusile.tools.explain_page.arena import lifetimes
from fusile.tools.explain_page.graph import fused_graph
from fusile.tools.explain_page.roofline import Roofline
from fusile.tools.memory import memory_use
from fusile.tools.perf import KernelTime, time_runs, trace_kernels

_LATENCY_RUNS = 5
_NAMED_FAMILIES = ("attention", "convolution", "matmul")


def write_page(file: Path, title: str, engine: Engine, feeds: Mapping[str, Any], limits: Limits | None) -> None:
    latency = statistics.median(time_runs(engine, feeds, seconds=0, runs=_LATENCY_RUNS))
    trace = trace_kernels(engine, feeds, limits)
    kernels = list(trace.kernels.values())
    families = [_family(kernel) for kernel in kernels]
    family_ms: dict[str, float] = defaultdict(float)
    for family, kernel in zip(families, kernels, strict=True):
        family_ms[family] += kernel.milliseconds
    page = _render(
        title=title,
        latency_ms=latency * 1e3,
        kernels=kernels,
        families=families,
        family_ms=family_ms,
        graph=fused_graph(trace, [name for name, _ in engine.outputs]),
        roofline=Roofline(kernels, limits),
        buffers=lifetimes(trace),
        memory=memory_use(trace.module, trace.sizes),
    )
    try:
        file.write_text(page, "utf-8")
    except OSError as error:
        raise FusileError(f"Cannot write {str(file)!r}: {error.strerror}.") from None


def _family(time: KernelTime) -> str:
    """What decides a kernel's colour."""
    named = (family for family in _NAMED_FAMILIES if any(family in name for name in time.kernel.operators))
    return next(named, "pointwise" if time.flops else "copy")


def _render(**context: Any) -> str:
    """Names from a model stay text: the template escapes every value, and the page lets only its own script run."""
    loader = jinja2.PackageLoader(__name__, "templates")
    environment = jinja2.Environment(
        loader=loader,
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": _duration, "percent": "{:.3%}".format}
    script = environment.get_template("page.js").render()
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return environment.get_template("page.html").render(script_hash=script_hash, **context)


def _shown(value: object) -> object:
    if isinstance(value, float):
        return round(value, 2)
    return printable(value) if type(value) is str else value  # the template's own markup is of a subclass


def _duration(milliseconds: float) -> str:
    return f"{milliseconds:,.2f} ms" if milliseconds >= 1 else f"{milliseconds * 1e3:.0f} µs"
