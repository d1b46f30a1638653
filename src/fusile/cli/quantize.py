"""`fusile quantize`."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import fusile
from fusile.cli.display import print_json, progress
from fusile.cli.options import SAVED_FILE, TENSOR_FILES, Job, json_option
from fusile.targets import TARGETS
from fusile.tools.quantize.layers import OPERATORS
from fusile.tools.quantize.recipe import MODES

_FILES = click.Path(path_type=Path)


def _numbers(text: str) -> list[float]:
    return [float(number) for number in text.split(",")]


@click.command()
@click.argument("model")
@click.option("--mode", type=click.Choice(MODES), default=MODES[0], show_default=True)
@click.option("-c", "--calibration", multiple=True, type=_FILES, help=f"A {TENSOR_FILES}, an image or a folder.")
@click.option("--held-out", multiple=True, type=_FILES, help="Samples on which to measure errors, in the same form.")
@click.option("--max-error", type=float, help="Widen layers until |y - y0| / |y0| is within this.")
@click.option("--percentile", type=float, default=100, help="Where ranges end, as 99.99.  [default: min-max]")
@click.option("--group-size", type=int, help="How many weights share a scale.  [default: 32 for int4, else a channel]")
@click.option(
    "--operator", "operators", multiple=True, type=click.Choice(OPERATORS), default=OPERATORS, help="[default: all]"
)
@click.option("--exclude", multiple=True, metavar="LAYER", help="Leave this layer in float.")
@click.option("--image-size", type=_numbers, metavar="N|H,W", help="Images are scaled and cropped to this.")
@click.option("--image-mean", type=_numbers, default="0", metavar="N|R,G,B", help="It is taken off pixel / 255.")
@click.option("--image-deviation", type=_numbers, default="1", metavar="N|R,G,B", help="The rest is divided by it.")
@click.option("--target", type=click.Choice(TARGETS), default=TARGETS[0], show_default=True)
@click.option("--shape", multiple=True, metavar="NAME=SIZES", help="As batch=1, sequence=1..512 or x=1,3,224,224.")
@click.option("-o", "--output", type=SAVED_FILE, help="Save the engine to this file.")
@json_option
def quantize(
    model: str,
    calibration: Sequence[Path],
    held_out: Sequence[Path],
    target: str,
    shape: Sequence[str],
    output: Path | None,
    as_json: bool,
    **recipe: Any,
) -> None:
    """Quantize a model, and report each layer's error."""
    job = Job(model, target, threads=None, tune=False, precision=None, shape=shape, inputs=(), seed=0)
    program = fusile.quantize(
        job.path,
        calibration=calibration or None,
        held_out=held_out or None,
        shapes=job.shapes,
        target=target,
        **recipe,
    )
    if as_json:
        print_json(_without_infinities(dataclasses.asdict(program.report)))
    else:
        click.echo(program.report)
    if output:
        with progress("compiling"):
            fusile.compile(program, target).save(output)


def _without_infinities(value: Any) -> Any:
    """JSON has none, so an error that is beyond measure becomes null."""
    if isinstance(value, dict):
        return {key: _without_infinities(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_infinities, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
