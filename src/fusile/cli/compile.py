"""`fusile compile`."""

from pathlib import Path

import click

from fusile.cli.display import print_json, progress
from fusile.cli.options import SAVED_FILE, Job, json_option, takes_job
from fusile.errors import printable


@click.command("compile")
@takes_job
@click.option("-o", "--output", required=True, type=SAVED_FILE, help="The file to write.")
@json_option
def compile_command(job: Job, output: Path, as_json: bool) -> None:
    """Compile a model into one file, which starts quickly.

    With --input it is run once first, so that the file holds any variant that such inputs need.
    """
    engine = job.compile()
    if job.inputs:
        engine.run(job.feeds)
    with progress("saving"):
        engine.save(output)
    size = output.stat().st_size
    if as_json:
        print_json({"file": str(output), "bytes": size, "variants": engine.variants, "host_steps": engine.host_steps})
    else:
        click.echo(printable(f"Wrote {output}, {size:,} bytes."))
