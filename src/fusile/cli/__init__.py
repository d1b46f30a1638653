"""The `fusile` command. It exits with 1 for a mismatch, and with 2 for an error."""

import io
import sys
from typing import Any

import click

from fusile.cli import commands
from fusile.cli.compile import compile_command
from fusile.cli.export import export_command
from fusile.cli.quantize import quantize
from fusile.errors import FusileError


class _Failure(click.ClickException):
    exit_code = 2


class _Group(click.Group):
    def invoke(self, context: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a name may be beyond the terminal's encoding
        try:
            return super().invoke(context)
        except FusileError as error:
            raise _Failure(str(error)) from error


@click.group(
    cls=_Group,
    commands=[
        commands.run,
        commands.perf,
        commands.verify,
        commands.inspect,
        commands.explain,
        compile_command,
        export_command,
        quantize,
    ],
)
@click.version_option(package_name="fusile")
def main() -> None:
    """Compiles ONNX models into fused machine code.

    MODEL is an ONNX file or one that Fusile has saved, or hf://OWNER/REPO/FILE for one on Hugging Face.
    """
