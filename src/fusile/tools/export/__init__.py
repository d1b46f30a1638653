"""A model as a shared library that needs no Python: its kernels and its schedule, linked with a little C."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from fusile.api import AnyModel, open_source
from fusile.errors import FusileError
from fusile.ir.guards import NeedsExample
from fusile.ir.inputs import TensorInfo
from fusile.ir.program import Program
from fusile.passes.runner import run_passes
from fusile.runtime.engine import Engine
from fusile.runtime.executable import Recipe
from fusile.runtime.narrowing import ShapeOptions, is_ranked, with_shapes
from fusile.storage.archive import replacing
from fusile.storage.saved import SavedSource
from fusile.targets import Options
from fusile.targets.cpu import Target
from fusile.targets.cpu.codegen.function import Code
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.jit import object_code, with_callees
from fusile.targets.cpu.runtime.generation import write_code
from fusile.targets.cpu.runtime.pool import dismiss, serve
from fusile.tools.export.interface import check_native, check_passable, interface_of
from fusile.tools.export.machines import System, find_isa, find_system
from fusile.tools.export.source import header, sources
from fusile.tools.export.weights import Weights
from fusile.tools.export.zig import ZigFailure, run_zig


def export(
    model: "AnyModel | Engine",
    path: str | os.PathLike[str],
    *,
    cpu: str | None = None,
    target_triple: str | None = None,
    shapes: ShapeOptions | None = None,
    outputs: Sequence[str] | None = None,
    precision: str | None = None,
) -> list[Path]:
    """Writes a shared library, its header and its weights, and returns their paths.

    Args:
        model: Whatever `compile` takes, or an engine. An engine or a saved file brings its shapes and its precision.
        path: Such as "build/net". Its last part names the files, and begins the names of the functions.
        cpu: The oldest processor to run on, by LLVM's name, such as "x86-64-v3" or "neoverse-n1". By default, this one.
        target_triple: Another system: "x86_64-linux", "aarch64-linux", "aarch64-macos" or "x86_64-windows".
        shapes, outputs, precision: As for `compile`.
    """
    if not isinstance(path, str | os.PathLike) or not re.fullmatch(r"[A-Za-z]\w*", name := Path(path).name, re.ASCII):
        raise FusileError(f"The last part of {str(path)!r} must be a name in C, as in 'build/net'.")
    system = find_system(target_triple)
    isa = find_isa(system, cpu)
    program, recipe = _program(model, shapes or {}, outputs)
    module = program.main
    module.donate(())
    output_names = [name for name, _ in program.outputs]
    run_passes(module, Target(Options(recipe.threads, precision=precision or recipe.precision), isa).passes())
    check_native(module)
    check_passable([*map(TensorInfo, module.parameters, (at.shape for at in module.parameters.values()))], "input")
    check_passable([*map(TensorInfo, output_names, (at.shape for at in module.results))], "output")
    interface = interface_of(module, output_names)
    image, codes = write_code(interface.schedule, isa)
    workers = [serve(isa), dismiss(isa)]
    weights = Weights([at.op.evaluate() for at, _ in interface.schedule.literals], [code.name for code in codes])
    tests = {feature: test for feature, test in system.tests.items() if isa.has(feature)}
    texts = sources(name, interface, image, weights, tests, [code.name for code in workers])
    texts["public.h"] = header(name, interface, list(tests))
    with TemporaryDirectory() as scratch:
        built = _link(Path(scratch), name, texts, with_callees([*codes, *workers]), isa, system)
        writers = {file.name: _copier(file) for file in built}
        writers |= {f"{name}.h": _copier(Path(scratch, "public.h")), f"{name}.weights": weights.write}
        return _write_all(Path(path).parent, writers)


def _program(model: "AnyModel | Engine", shapes: ShapeOptions, outputs: Sequence[str] | None) -> tuple[Program, Recipe]:
    if isinstance(model, Engine):
        if outputs is not None:
            raise FusileError("An engine's outputs were chosen when it was compiled; export its model instead.")
        source, declared, recipe = model._source, model.inputs, model._compiler.recipe
    else:
        source = open_source(model, outputs)
        declared, recipe = source.inputs, source.recipe if isinstance(source, SavedSource) else Recipe("cpu")
    inputs = with_shapes(declared, shapes)
    if unranked := [name for name, shape in inputs if not is_ranked(shape)]:
        raise NeedsExample(f"The model does not declare the shape of {unranked}; give it in `shapes`.")
    dense = [TensorInfo(name, shape.as_standard() if shape.is_numeric else shape) for name, shape in inputs]
    return source.build(dense, {}, None), recipe


def _link(
    folder: Path, name: str, texts: dict[str, str], codes: Sequence[Code], isa: Isa, system: System
) -> list[Path]:
    for file, text in texts.items():
        (folder / file).write_text(text, "ascii")
    for code in codes:
        hidden = replace(code, text=code.text.replace("define i64", "define hidden i64"))  # from other libraries
        (folder / f"{code.name}.o").write_bytes(object_code(hidden, isa))
    (folder / "objects").write_text("\n".join(f"{code.name}.o" for code in codes))
    library = system.library.format(name)
    own = {
        ".so": [f"-Wl,-soname,{library}", "-Wl,-z,defs", "-lm", "-lpthread"],
        ".dylib": [f"-Wl,-install_name,@rpath/{library}"],
        ".dll": [f"-Wl,--out-implib,{name}.lib"],
    }[Path(library).suffix]
    flags = ["-target", system.target, "-mcpu=baseline", "-shared", "-O2", "-s", "-fvisibility=hidden", *own]
    try:
        run_zig("cc", *flags, "library.c", "@objects", "-o", library, folder=folder)
    except ZigFailure as failure:
        raise FusileError(f"Cannot link {library}. Does C use the name {name!r} already? {failure}") from None
    return [folder / library, *folder.glob(f"{name}.lib")]


def _copier(file: Path) -> Callable[[BinaryIO], object]:
    return lambda target: target.write(file.read_bytes())


def _write_all(folder: Path, writers: Mapping[str, Callable[[BinaryIO], object]]) -> list[Path]:
    """No old file is replaced before all new ones are whole. A process that has one mapped keeps it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as files:
            for name, write in writers.items():
                write(file := files.enter_context(replacing(folder / name)))
                file.flush()
    except OSError as error:
        raise FusileError(f"Cannot write to {str(folder)!r}: {error.strerror}.") from None
    return [folder / name for name in writers]
