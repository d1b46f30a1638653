"""The arguments that commands share, and what they lead to."""

import mimetypes
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, wraps
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from fusile.api import MAX_THREADS, build_engine, open_cached
from fusile.cli.display import progress
from fusile.errors import FusileError
from fusile.ir.dims import Dim
from fusile.ir.dtypes import Array
from fusile.runtime.engine import Engine
from fusile.runtime.narrowing import ShapeOptions, with_shapes
from fusile.runtime.sources import Source
from fusile.storage.hub import read_local
from fusile.storage.saved import SavedSource, open_saved
from fusile.targets import PRECISIONS, TARGETS, Limits, Options, find_target
from fusile.tools.feeds import load_inputs, made_up_inputs

_SAVED_OPTIONS = ("target", "threads", "tune", "precision")  # a saved file gives their defaults

_MODEL_SUFFIXES = """
    .onnx .onnxjson .onnxtext .onnxtxt .pb .pbtxt .prototxt .textproto .txtpb
    .dll .gguf .keras .npy .npz .ort .pt .pt2 .pth .safetensors .so .tflite"""

TENSOR_FILES = ".npz, .npy, .json or .pb file, or a test_data_set_N folder"

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
shape_option = click.option(
    "--shape", multiple=True, metavar="NAME=SIZES", help="As batch=1, sequence=1..512 or x=1,3,224,224."
)


class OutputFile(click.Path):
    """The path for a file of one format. It is refused if its suffix names another."""

    def __init__(self, kind: str, *suffixes: str) -> None:
        super().__init__(dir_okay=False, path_type=Path)
        self._kind, self._suffixes = kind, suffixes

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        suffix = Path(value).suffix.lower()
        media_type = mimetypes.MimeTypes().types_map[True].get(suffix)
        names_a_format = suffix in _MODEL_SUFFIXES.split() or media_type not in (None, "application/octet-stream")
        if names_a_format and suffix not in self._suffixes:
            raise FusileError(f"This writes {self._kind}, not a {suffix} file. End its name in {self._suffixes[0]}.")
        return super().convert(value, param, ctx)


SAVED_FILE = OutputFile("an engine that only Fusile reads", ".fusile")


@dataclass
class Job:
    model: str
    target: str = "cpu"
    threads: int | None = None
    tune: bool = False
    precision: str | None = None
    shape: Sequence[str] = ()
    inputs: Sequence[str] = ()
    seed: int = 0

    @cached_property
    def _opened(self) -> tuple[Path, Source]:
        def read(path: Path) -> Source:
            with progress("reading the model"):  # a download shows its own progress
                return open_saved(path, trusted=True) if path.suffix == ".fusile" else open_cached(path)

        return read_local(self.model, read)

    @property
    def path(self) -> Path:
        return self._opened[0]

    @property
    def source(self) -> Source:
        return self._opened[1]

    @cached_property
    def shapes(self) -> ShapeOptions:
        names = [name for name, _ in self.source.inputs]
        return dict(_shape_option(text, names) for text in self.shape)

    @cached_property
    def feeds(self) -> dict[str, Array]:
        signature = with_shapes(self.source.inputs, self.shapes)
        return load_inputs(self.inputs, signature) if self.inputs else made_up_inputs(signature, self.seed)

    def measure_limits(self) -> Limits | None:
        return find_target(self.target, Options(self.threads, precision=self.precision)).measure_limits()

    def compile(self, target: str | None = None) -> Engine:
        source, shapes = self.source, self.shapes
        with progress("compiling"):
            options = Options(self.threads, self.tune, None if target else self.precision)
            return build_engine(source, find_target(target or self.target, options), shapes)


def _shape_option(text: str, inputs: Sequence[str]) -> tuple[str, int | Dim | list[int | Dim]]:
    name, _, sizes = text.rpartition("=")
    ranges = [re.fullmatch(r"\s*(\d+)(?:\.\.(\d+))?\s*", size) for size in re.split("[,x]", sizes)]
    if not name or not all(ranges):
        raise FusileError(f"--shape {text!r} should look like batch=1, sequence=1..512 or image=1,3,224,224.")
    dims = [Dim(min=int(size[1]), max=int(size[2])) if size[2] else int(size[1]) for size in filter(None, ranges)]
    return name, dims if name in inputs or len(dims) > 1 else dims[0]


def takes_job(command: Callable[..., None]) -> Callable[..., None]:
    """Adds MODEL and the options that say how to compile and feed it. The command gets them as one `Job`."""

    @click.argument("model")
    @click.option("--target", type=click.Choice(TARGETS), default=TARGETS[0], show_default=True)
    @click.option("--threads", type=click.IntRange(1, MAX_THREADS), help="By default, one for each core.")
    @click.option("--tune", is_flag=True, help="Time the candidate blockings and algorithms, and remember the winners.")
    @click.option("--precision", type=click.Choice(PRECISIONS), help="For products and convolutions.")
    @shape_option
    @click.option("-i", "--input", "inputs", multiple=True, metavar="[NAME=]FILE", help=f"A {TENSOR_FILES}.")
    @click.option("--seed", type=click.IntRange(0), default=0, help="For the inputs that are made up without --input.")
    @wraps(command)
    def with_job(**arguments: Any) -> None:
        job = Job(**{field: arguments.pop(field) for field in Job.__dataclass_fields__})
        if type(job.source) is SavedSource:
            for option in _SAVED_OPTIONS:
                if click.get_current_context().get_parameter_source(option) is ParameterSource.DEFAULT:
                    setattr(job, option, getattr(job.source.recipe, option))
        command(job, **arguments)

    return with_job
