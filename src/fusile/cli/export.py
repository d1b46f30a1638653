"""`fusile export`."""

from collections.abc import Sequence
from pathlib import Path

import click

from fusile.cli.display import print_json, progress
from fusile.cli.options import Job, json_option, shape_option
from fusile.errors import printable
from fusile.targets import PRECISIONS


@click.command("export")
@click.argument("model")
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="Such as build/net.")
@click.option("--cpu", help="The oldest processor to run on, such as x86-64-v3 or neoverse-n1.  [default: this one]")
@click.option("--target-triple", help="x86_64-linux, aarch64-linux, aarch64-macos or x86_64-windows.")
@click.option("--precision", type=click.Choice(PRECISIONS), help="For products and convolutions.")
@shape_option
@json_option
def export_command(
    model: str,
    output: Path,
    cpu: str | None,
    target_triple: str | None,
    precision: str | None,
    shape: Sequence[str],
    as_json: bool,
) -> None:
    """Write a model as a C library that needs no Python, with its header and its weights."""
    from fusile.tools.export import export

    shapes = Job(model, shape=shape).shapes if shape else None
    with progress("exporting"):
        files = export(model, output, cpu=cpu, target_triple=target_triple, shapes=shapes, precision=precision)
    sizes = {str(file): file.stat().st_size for file in files}
    if as_json:
        print_json({"files": sizes})
    else:
        click.echo("\n".join(printable(f"Wrote {file}, {size:,} bytes.") for file, size in sizes.items()))
