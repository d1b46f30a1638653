"""Output for people and for scripts. Names from a model stay text: no markup, and no control characters."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import click
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from fusile.errors import printable
from fusile.progress import reported

_UNLIMITED_WIDTH = 10_000


def progress(activity: str) -> AbstractContextManager[None]:
    """A spinner on standard error, if that is a terminal."""
    return reported(activity, at_once=True)


def print_json(report: Any) -> None:
    click.echo(json.dumps(report, indent=2, default=dataclasses.asdict, allow_nan=False))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that begins with `>` is for numbers."""
    columns = (
        Column(heading.lstrip(">"), justify="right", no_wrap=True)
        if heading[0] == ">"
        else Column(heading, overflow="fold")
        for heading in headings
    )
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console()
    console.width = console.width if console.is_terminal else _UNLIMITED_WIDTH
    console.print(table)
    console.print()


def abridged(words: Sequence[str], limit: int) -> str:
    return " ".join(words[:limit]) + (f" (+{len(words) - limit})" if len(words) > limit else "")
