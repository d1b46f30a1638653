"""From a model to an engine. onnx and the targets are imported only on need."""

import copyreg
import io
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from fusile.errors import FusileError
from fusile.ir.control_op import ControlOp
from fusile.ir.module import Module
from fusile.ir.program import Program
from fusile.ops.cache import Append
from fusile.ops.custom import Custom
from fusile.ops.sizes import Inspection
from fusile.progress import reported
from fusile.runtime.engine import Engine
from fusile.runtime.executable import Compiler, Executable, Recipe
from fusile.runtime.narrowing import ShapeOptions, is_ranked, with_shapes
from fusile.runtime.sources import OnnxSource, ProgramSource, Source, with_overridable
from fusile.storage.archive import Archive
from fusile.storage.disk_cache import cached_program, cached_source
from fusile.storage.hub import is_remote, read_local
from fusile.storage.saved import SavedSource, engine_bytes, is_saved, open_saved, save_engine
from fusile.storage.store import Store
from fusile.targets import Options, SavesCode, Target, compile_module, find_target, target_name

if TYPE_CHECKING:
    import onnx
    import torch

OnnxModel: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"
AnyModel: TypeAlias = "OnnxModel | Program | torch.export.ExportedProgram"

MAX_THREADS = 1024


def compile(
    model: AnyModel,
    target: str = "cpu",
    *,
    threads: int | None = None,
    shapes: ShapeOptions | None = None,
    outputs: Sequence[str] | None = None,
    precision: str | None = None,
    donate: Iterable[str] = (),
    offload_copy: bool = True,
    tune: bool = False,
    overridable: Iterable[str] = (),
) -> Engine:
    """Compiles a model.

    Args:
        model: The path or the bytes of an ONNX file, `hf://OWNER/REPO/FILE`, an `onnx.ModelProto`, a `Program`, or a
            `torch.export.ExportedProgram` or the path of its .pt2 file. Of a saved file, only the program is used.
        target: "cpu", "gpu", or "ref" for NumPy.
        threads: How many threads a call may use. By default, one for each core that the process may run on.
        shapes: Fixes or bounds sizes, by a dimension's name (`{"batch": 1, "sequence": Dim(max=512)}`) or by an
            input's (`{"image": [1, 3, 224, 224]}`).
        outputs: The names of the tensors to return, which may be any in the model.
        precision: "fp16" or "bf16" rounds what products and convolutions read and write; they still sum in float32.
            "tf32" lets a GPU's matrix units multiply float32.
        donate: The names of inputs whose arrays a call may overwrite.
        offload_copy: On "gpu", False makes a call take and return device tensors in place of NumPy arrays.
        tune: Times the candidate blockings and algorithms of each product, and remembers the winners on disk.
        overridable: The names of initializers that are inputs too. A call that leaves one out gets the model's value.
    """
    chosen = _target(Recipe(target, threads, precision, (), offload_copy, tune))
    source = (open_cached if isinstance(chosen, SavesCode) else open_source)(model, outputs)
    with compiling(model):
        return build_engine(source, chosen, shapes, donate, overridable)


def compiling(model: object) -> AbstractContextManager[None]:
    """Shows the progress of what is compiled meanwhile."""
    return reported(f"Fusile is compiling {Path(model).name if isinstance(model, str | os.PathLike) else 'a model'}")


def load(path: str | os.PathLike[str], *, threads: int | None = None) -> Engine:
    """The engine that `Engine.save` wrote. The file holds machine code: trust it as you would an executable.

    On another kind of machine, or in another release, it is compiled again. `threads` replaces the saved option.
    """
    if not isinstance(path, str | os.PathLike):
        raise FusileError(f"`load` takes the path of a saved file, not a {type(path).__name__}.")
    saved = open_saved(path, trusted=True)
    with compiling(path):
        return _restored(saved, saved, threads)


def _unpickled(data: bytes, subject: str = "The pickled engine") -> Engine:
    """The program is taken out, so that the engine need not keep all of `data`."""
    saved = SavedSource(Archive(io.BytesIO(data), subject), trusted=True)
    with compiling(data):
        return _restored(saved, saved.opened(), None)


copyreg.pickle(Engine, lambda engine: (_unpickled, (engine_bytes(engine._snapshot()),)))


def _restored(saved: SavedSource, source: Source, threads: int | None) -> Engine:
    recipe = saved.recipe if threads is None else replace(saved.recipe, threads=threads)
    compiler = _compiler(_target(recipe), recipe.donate)
    return Engine(source, saved.inputs, compiler, save_engine, saved.compiled(compiler, saved.inputs))


def _target(recipe: Recipe) -> Target:
    if (threads := recipe.threads) is not None and not (isinstance(threads, int) and 1 <= threads <= MAX_THREADS):
        raise FusileError(f"`threads` must be a number from 1 to {MAX_THREADS}, not {threads!r}.")
    options = Options(threads, tune=recipe.tune, precision=recipe.precision, offload_copy=recipe.offload_copy)
    return find_target(recipe.target, options)


def parse_onnx(
    model: OnnxModel, *, shapes: ShapeOptions | None = None, outputs: Sequence[str] | None = None
) -> Program:
    """The program for an ONNX model. The arguments are those of `compile`."""
    source = open_source(model, outputs)
    inputs = with_shapes(source.inputs, shapes or {})
    if unranked := [name for name, shape in inputs if not is_ranked(shape)]:
        raise FusileError(f"The model does not declare the shape of {unranked}; give it in `shapes`.")
    return source.build(inputs, {}, None)


def open_source(model: AnyModel, outputs: Sequence[str] | None = None) -> Source:
    if isinstance(model, Program):
        return ProgramSource(model, outputs)
    if _is_exported(model):
        return ProgramSource(import_pytorch(model), outputs)
    if is_remote(model):
        return read_local(model, partial(open_source, outputs=outputs))[1]
    if isinstance(model, str | os.PathLike) and is_saved(model):
        return open_saved(model, outputs)
    return _read(outputs, model, lambda path: None)


def open_cached(model: AnyModel, outputs: Sequence[str] | None = None) -> Source:
    """`open_source`, by way of the disk cache. What `build_engine` compiles from the result is cached too."""
    if is_remote(model):
        return read_local(model, partial(open_cached, outputs=outputs))[1]
    if _is_exported(model):
        return cached_program(import_pytorch(model), outputs)
    content: Path | bytes | None = None
    if isinstance(model, str | os.PathLike):
        content = None if is_saved(model) else Path(model)
    elif isinstance(model, bytes):
        content = model
    elif not isinstance(model, Program) and Store.of_user():
        from fusile.frontends.onnx.reader import serialized

        if data := serialized(model):  # only to recognize it by
            return cached_source(data, outputs, lambda _, opening: _read(outputs, model, opening))
    if content is None:
        return open_source(model, outputs)
    return cached_source(content, outputs, partial(_read, outputs))


def is_pt2(model: object) -> bool:
    return isinstance(model, str | os.PathLike) and Path(model).suffix == ".pt2"


def _is_exported(model: object) -> bool:
    """There is no such object until PyTorch has been imported."""
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].export.ExportedProgram)


def import_pytorch(model: Any) -> Program:
    try:
        from fusile.frontends.torch.exported import import_exported, read_exported
    except ModuleNotFoundError as missing:
        raise FusileError(
            f"A .pt2 file needs {missing.name}. Install it with: pip install 'fusile[torch]'"
        ) from missing
    return import_exported(model) if _is_exported(model) else read_exported(Path(model))


def _read(outputs: Sequence[str] | None, model: object, opening: Callable[[Path], None]) -> OnnxSource | ProgramSource:
    if is_pt2(model):
        return ProgramSource(import_pytorch(model), outputs)
    if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
        raise FusileError('Give a PyTorch module to torch.export.export first, or to torch.compile(backend="fusile").')

    from fusile.frontends.onnx.importer import check_supported
    from fusile.frontends.onnx.reader import read_model

    source = OnnxSource(read_model(model, opening), outputs)
    check_supported(source.model)
    return source


def build_engine(
    source: Source,
    target: Target,
    shapes: ShapeOptions | None = None,
    donate: Iterable[str] = (),
    overridable: Iterable[str] = (),
) -> Engine:
    declared = with_overridable(source, [overridable] if isinstance(overridable, str) else overridable)
    donated = {donate} if isinstance(donate, str) else set(donate)
    if unknown := donated - {name for name, _ in declared}:
        raise FusileError(f"Cannot donate {sorted(unknown)}: the inputs are {[name for name, _ in declared]}.")
    inputs, compiler = with_shapes(declared, shapes or {}), _compiler(target, donated)
    watched = target.options.validate or target.options.observe
    if watched or not isinstance(source, SavedSource):
        return Engine(source, inputs, compiler, save_engine)
    return Engine(
        source, inputs, compiler, save_engine, source.compiled(compiler, inputs), source.keeper(compiler, inputs)
    )


def _compiler(target: Target, donate: Iterable[str]) -> Compiler:
    donated, options = set(donate), target.options

    def compile_variant(module: Module) -> Executable:
        for instruction in module:
            if isinstance(instruction.op, Custom):
                instruction.op.overwritable(*instruction.input_shapes)  # refuses a second alias on every target
        caches = {at.inputs[0] for at in module if isinstance(at.op, Append)}  # appending again does no harm
        own = {name for name, parameter in module.parameters.items() if parameter in caches}
        module.donate(own if _may_start_over(module) else own | donated)
        return compile_module(target, module)

    recipe = Recipe(
        target_name(target),
        options.threads,
        options.precision,
        tuple(sorted(donated)),
        options.offload_copy,
        options.tune,
    )
    return Compiler(recipe, compile_variant, target.intake, target.native if isinstance(target, SavesCode) else None)


def _may_start_over(module: Module) -> bool:
    """A guess that fails midway hands the call to another variant, which needs the inputs intact."""
    return any(at.op.binds or isinstance(at.op, Inspection | ControlOp) for at in module)
