"""The commands. Each asks a tool for a report, and prints it."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from fusile.api import is_pt2
from fusile.cli.display import abridged, print_json, print_table, progress
from fusile.cli.options import TENSOR_FILES, Job, OutputFile, json_option, takes_job
from fusile.errors import FusileError, printable
from fusile.ir.guards import NeedsExample
from fusile.ir.inputs import TensorInfo, checked_inputs
from fusile.ir.shape import Shape
from fusile.runtime.narrowing import is_ranked, seen_in, with_shapes
from fusile.runtime.schedule_text import format_schedule
from fusile.storage.hub import read_local
from fusile.storage.saved import is_saved
from fusile.targets import Options, find_target
from fusile.tools import explain as explaining
from fusile.tools.bisect import first_wrong_node, first_wrong_step
from fusile.tools.json_values import to_json
from fusile.tools.perf import measure
from fusile.tools.result_files import Writer
from fusile.tools.tensor_files import Reader, numbered_files
from fusile.tools.verify import compare, run_onnxruntime

_PREVIEWED = 6  # elements of each output


@click.command()
@takes_job
@click.option("-o", "--output", metavar="FILE", help=f"Write the outputs to this {TENSOR_FILES}.")
@click.option("--values", "whole", is_flag=True, help="Print all values. With --json they are nested lists of numbers.")
@json_option
def run(job: Job, output: str | None, whole: bool, as_json: bool) -> None:
    """Run a model once."""
    writer = Writer(output, len(job.source.outputs)) if output else None
    feeds, engine = job.feeds, job.compile()
    values = engine.run(feeds)
    results = list(zip(engine.outputs, values, strict=True))
    if writer:
        writer.write(list(zip(engine.inputs, checked_inputs(engine.inputs, feeds), strict=True)), results)
    rows = [{"name": name, **_preview(x), **({"values": to_json(x)} if whole else {})} for (name, _), x in results]
    if as_json:
        print_json({"outputs": rows, "host_steps": engine.host_steps})
    else:
        print_table(
            ["output", "shape", "values" if whole else "first values"],
            ([row["name"], row["shape"], row["values"] if whole else " ".join(row["first"])] for row in rows),
        )


def _preview(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return {"shape": f"map of {len(value)}", "first": [f"{k}={v}" for k, v in value.items()][:_PREVIEWED]}
    if not isinstance(value, np.ndarray):
        first = _preview(value[0])["first"] if value and isinstance(value[0], dict) else []
        return {"shape": "none" if value is None else f"sequence of {len(value)}", "first": first}
    return {"shape": str(Shape.of(value)), "first": [str(item) for item in value.flat[:_PREVIEWED]]}


@click.command()
@takes_job
@click.option("--seconds", type=click.FloatRange(0), default=2.0, show_default=True, help="How long to measure.")
@click.option("--runs", type=click.IntRange(1), help="Measure this many runs instead.")
@json_option
def perf(job: Job, seconds: float, runs: int | None, as_json: bool) -> None:
    """Time a model, and each of its kernels."""
    feeds, engine = job.feeds, job.compile()
    report = measure(engine, feeds, seconds, runs, job.measure_limits())
    if as_json:
        print_json(report)
        return
    total = sum(each.milliseconds for each in report.kernels)
    rows = (
        [
            f"{each.milliseconds:.3f}",
            f"{each.milliseconds / total:.1%}",
            f"{each.gflops:.1f}",
            "-" if each.limit_ms is None else f"{each.limit_ms / each.milliseconds:.0%}",
            str(each.launches),
            *_kernel_cells(each.kernel, 2),
        ]
        for each in report.kernels
    )
    print_table([">ms", ">share", ">GFLOP/s", ">of limit", ">launches", "kernel", "result", "source nodes"], rows)
    click.echo("latency     " + ", ".join(f"{name} {value:.3f} ms" for name, value in report.latency_ms.items()))
    click.echo(f"throughput  {report.runs_per_second:.1f} runs/s over {report.runs} runs")
    if limits := report.limits:
        click.echo(f"limits      {limits.gflops:.0f} GFLOP/s, {limits.gigabytes_per_second:.1f} GB/s from memory")
    memory = report.memory
    click.echo(
        f"memory      arena {memory.arena_bytes:,} bytes, largest sum of live tensors {memory.peak_live_bytes:,} bytes"
    )


def _kernel_cells(kernel: explaining.KernelSummary, nodes: int) -> list[str]:
    return [abridged(kernel.operators, 5), kernel.result, abridged(kernel.nodes, nodes)]


@click.command()
@takes_job
@click.option(
    "--against",
    metavar="ref|onnxruntime|FILE",
    help="An engine, or the right outputs.  [default: the outputs in the input's folder, or else ref]",
)
@click.option("--tolerance", type=click.FloatRange(0), help="Of |y - y0| / |y0|.  [default: 1e-4, or 2e-2 for 16 bits]")
@click.option(
    "--bisect", is_flag=True, help="On a mismatch, name the first node, pass or kernel at which results part."
)
@json_option
def verify(job: Job, against: str | None, tolerance: float | None, bisect: bool, as_json: bool) -> None:
    """Compare a target's results with an oracle's. Exits with 1 if they differ."""
    against = against or _default_oracle(job)
    if against not in ("ref", "onnxruntime") and not Path(against).exists():
        raise FusileError(f"--against takes ref, onnxruntime or a file of outputs, and {against!r} is none of them.")
    if against == "onnxruntime" and is_saved(job.path):
        raise FusileError("ONNX Runtime cannot read a saved file. Verify it against ref, or verify its ONNX model.")
    if against == "onnxruntime" and is_pt2(job.path):
        raise FusileError("ONNX Runtime cannot read a .pt2 file. Verify it against ref, or against a file of outputs.")
    feeds, engine = job.feeds, job.compile()
    results = {name: value for (name, _), value in zip(engine.outputs, engine.run(feeds), strict=True)}
    expected = _expected(job, against, engine.outputs)
    outputs = [compare(name, value, expected[name], tolerance) for name, value in results.items() if name in expected]
    agrees, culprit = all(output.agrees for output in outputs), None
    if bisect and not agrees:
        with progress("bisecting"):
            culprit = first_wrong_step(job.source, job.target, feeds, job.shapes, tolerance)
            if against == "onnxruntime":
                culprit = first_wrong_node(job.path, feeds, tolerance) or culprit
    if as_json:
        print_json({"against": against, "agrees": agrees, "outputs": outputs, "parts_at": culprit})
    else:
        rows = (
            [x.name, "-" if x.error is None else f"{x.error:.1e}", "agrees" if x.agrees else "DIFFERS"] for x in outputs
        )
        print_table(["output", ">error", printable(f"against {against}")], rows)
        if bisect and not agrees:
            click.echo(f"Results part at {printable(culprit)}." if culprit else "No single step exceeds the tolerance.")
    sys.exit(0 if agrees else 1)


def _default_oracle(job: Job) -> str:
    """A later --input may replace some of a data set's inputs, and then its outputs no longer hold."""
    return job.inputs[-1] if job.inputs and numbered_files(Path(job.inputs[-1]), "output") else "ref"


def _expected(job: Job, against: str, outputs: Sequence[TensorInfo]) -> dict[str, Any]:
    """A file may hold only some of the outputs."""
    names = [name for name, _ in outputs]
    if against == "ref":
        return dict(zip(names, job.compile("ref").run(job.feeds), strict=True))
    if against == "onnxruntime":
        return dict(zip(names, run_onnxruntime(job.path, job.feeds, names), strict=True))
    expected = Reader("output", outputs).sample(Path(against))
    if not expected or not expected.keys() <= set(names):
        raise FusileError(f"{against!r} holds {list(expected)}, but the model's outputs are {names}.")
    return expected


@click.command()
@click.argument("model")
@click.option("--schedule", is_flag=True, help="Compile the model, and print the steps of a call instead.")
@click.option("--target", type=click.Choice(["cpu", "gpu"]), default="cpu", show_default=True, help="For --schedule.")
@click.option("--shape", multiple=True, metavar="NAME=SIZES", help="For --schedule, as in the other commands.")
@json_option
def inspect(model: str, schedule: bool, target: str, shape: Sequence[str], as_json: bool) -> None:
    """List a model's inputs, outputs and operators, and whatever is unsupported. Or print its schedule."""
    if schedule:
        _print_schedule(Job(model, target, shape=shape), as_json)
        return
    from fusile.tools.summary import summarize_file

    _, report = read_local(model, summarize_file)
    if as_json:
        print_json(report)
        return
    print_table(["input", "shape"], report.inputs.items())
    print_table(["output", "declared shape"], report.outputs.items())
    print_table(["operator", ">nodes"], report.operators.items())
    click.echo(
        printable("opsets       " + ", ".join(f"{domain} {version}" for domain, version in report.opsets.items()))
    )
    click.echo(f"weights      {report.weight_bytes:,} bytes")
    click.echo(printable(f"unsupported  {', '.join(report.unsupported) or 'nothing'}"))


def _print_schedule(job: Job, as_json: bool) -> None:
    variants = job.compile()._variants.recent
    if not variants or not (schedule := variants[0].executable.schedule):
        raise NeedsExample("The model cannot be compiled until a call shows its inputs' shapes; give --shape.")
    if as_json:
        print_json({"schedule": format_schedule(schedule).splitlines()})
    else:
        click.echo(format_schedule(schedule))


@click.command()
@takes_job
@click.option(
    "--after", metavar="PASS", help='Print the program after this pass, or after "import".  [default: the last]'
)
@click.option(
    "--html",
    type=OutputFile("a web page", ".html", ".htm"),
    help="Time the kernels, and draw them on a page in this file instead.",
)
@json_option
def explain(job: Job, after: str | None, html: Path | None, as_json: bool) -> None:
    """Print the program after any pass, and the kernels with their source nodes."""
    if html:
        if after or as_json:
            raise FusileError("--html draws the finished program, so it takes neither --after nor --json.")
        _draw(job, html)
        return
    inputs = with_shapes(job.source.inputs, job.shapes)
    example = checked_inputs(inputs, job.feeds) if job.inputs else None
    if example is not None:
        inputs = seen_in(inputs, example, split_names=True)
    elif not all(is_ranked(shape) for _, shape in inputs):
        raise NeedsExample("The model does not declare its inputs' shapes; give --shape or --input.")
    with progress("running passes"):
        module = job.source.build(inputs, {}, example).main
        report = explaining.explain(
            module, find_target(job.target, Options(job.threads, job.tune, job.precision)), after
        )
    if as_json:
        print_json(report)
        return
    click.echo(f"# after {report.after}, of: {', '.join(report.passes)}\n{report.program}")
    print_table(["kernel", "result", "source nodes"], (_kernel_cells(each, len(each.nodes)) for each in report.kernels))


def _draw(job: Job, file: Path) -> None:
    from fusile.tools.explain_page import write_page

    feeds, engine = job.feeds, job.compile()
    with progress("timing the kernels"):
        limits = job.measure_limits()
        write_page(file, f"{job.path.name} on {job.target}", engine, feeds, limits)
