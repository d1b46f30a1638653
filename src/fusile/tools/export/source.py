"""The C around the generated code: the header, and the tables that `library.c` works from."""

import importlib.resources
import re
from collections.abc import Sequence
from typing import Any

import jinja2
import onnx

from fusile.ir.shape import Shape
from fusile.runtime.schedule import walk
from fusile.targets.cpu.runtime import frame, pool
from fusile.targets.cpu.runtime.workspace import Image
from fusile.tools.export.interface import MAX_RANK, Interface
from fusile.tools.export.statuses import Statuses, failure_of
from fusile.tools.export.weights import MAGIC, Weights


def _string(text: str | bytes) -> str:
    """A C literal. All that could end it, or a comment around it, is escaped."""
    data = text.encode(errors="backslashreplace") if isinstance(text, str) else text
    return '"' + re.sub(rb'[^ -~]|["\\?*]', lambda found: b"\\%03o" % found[0][0], data).decode() + '"'


def _comment(text: object) -> str:
    return re.sub(r"(?<=\*)/|(?<=/)\*|(?<=\?)\?|[^ -~]", lambda found: f"<{ord(found[0]):x}>", str(text))


def _type_number(shape: Shape) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(shape.dtype)


def _render(template: str, **context: Any) -> str:
    loader = jinja2.PackageLoader(__package__, "templates")
    environment = jinja2.Environment(
        loader=loader, undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters |= {"string": _string, "comment": _comment, "type_number": _type_number}
    return environment.get_template(template).render(max_rank=MAX_RANK, **context)


def header(name: str, interface: Interface, needs: Sequence[str]) -> str:
    return _render("header.h", name=name, inputs=interface.inputs, outputs=interface.outputs, needs=needs)


def sources(
    name: str, interface: Interface, image: Image, weights: Weights, tests: dict[str, str], workers: Sequence[str]
) -> dict[str, str]:
    """By their files' names. `tests` are the processor's, and `workers` the functions that run and end those."""
    status, failures = Statuses(), [failure_of(step) for step, _ in walk(interface.schedule.steps)]
    tables = _render(
        "model.h",
        name=name,
        **interface._asdict(),
        image=image,
        weights=weights,
        magic=MAGIC,
        tests=tests,
        workers=workers,
        frame=frame,
        pool=pool,
        status=status,
        failures=[status(message) if message else 0 for message in failures],
    )
    fixed = importlib.resources.files(__package__) / "templates"
    return {"model.h": tables, **{file: (fixed / file).read_text() for file in ("library.c", "system.h")}}
