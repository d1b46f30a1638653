"""Reading ONNX models. As in MIGraphX, a size that the model leaves open is 1 unless an option says otherwise."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fusile.compat.migraphx._program import program
from fusile.compat.migraphx._shape import DynamicDimension, as_size
from fusile.errors import FusileError
from fusile.frontends.onnx.graph import Model
from fusile.ir.dims import Dim, Size
from fusile.ir.inputs import TensorInfo, UnrankedShape
from fusile.ir.shape import Shape


@dataclass(frozen=True)
class _Options:
    default_dim_value: int = 0
    default_dyn_dim_value: DynamicDimension = field(default_factory=lambda: DynamicDimension(1, 1))
    dim_params: Mapping[str, DynamicDimension] = field(default_factory=dict)
    map_input_dims: Mapping[str, Sequence[int]] = field(default_factory=dict)
    map_dyn_input_dims: Mapping[str, Sequence[DynamicDimension]] = field(default_factory=dict)
    # These change nothing: an unknown operator is always refused, and a loop runs until it ends.
    skip_unknown_operators: bool = False
    print_program_on_error: bool = False
    max_loop_iterations: int = 10
    limit_max_iterations: int = 65535

    def shape_of(self, name: str, declared: Shape) -> Shape:
        if name in self.map_input_dims:
            given = Shape(declared.dtype, self.map_input_dims[name])
        elif name in self.map_dyn_input_dims:
            given = Shape(declared.dtype, map(as_size, self.map_dyn_input_dims[name])).named_after(name)
        elif type(declared) is Shape:
            return Shape(declared.dtype, map(self._size, declared.dims)).named_after(name)
        else:
            raise FusileError(f"Input {name!r} is {declared}. If it is a tensor, give its sizes in `map_input_dims`.")
        if isinstance(declared, UnrankedShape) or given.rank == declared.rank:
            return given
        if (given.dims, declared) != ((1,), Shape(declared.dtype)):
            raise FusileError(f"Input {name!r} is {declared}, so it cannot have the dimensions {list(given.dims)}.")
        return declared

    def _size(self, declared: Size) -> Size:
        if not isinstance(declared, Dim):
            return declared
        if declared.name in self.dim_params:
            return as_size(self.dim_params[declared.name], declared.name)
        return self.default_dim_value or as_size(self.default_dyn_dim_value, declared.name or None)


def parse_onnx(filename: str | os.PathLike[str], *options: Any, **named: Any) -> program:
    from fusile.frontends.onnx.reader import read_model

    return _imported(read_model(filename), _Options(*options, **named))


def parse_onnx_buffer(buffer: bytes, *options: Any, external_data_path: str = "", **named: Any) -> program:
    from fusile.frontends.onnx.reader import read_model

    folder = Path(external_data_path) if external_data_path else None
    return _imported(read_model(buffer, folder=folder), _Options(*options, **named))


def _imported(model: Model, options: _Options) -> program:
    from fusile.frontends.onnx.importer import check_supported, import_model

    check_supported(model)
    declared = dict(model.graph.inputs)
    if unknown := sorted({*options.map_input_dims, *options.map_dyn_input_dims} - declared.keys()):
        warnings.warn(f"Ignoring the sizes for {unknown}: the model's inputs are {list(declared)}.", stacklevel=3)
    inputs = [TensorInfo(name, options.shape_of(name, shape)) for name, shape in declared.items()]
    return program()._become(import_model(model, inputs))


def get_onnx_operators() -> list[str]:
    import onnx

    import fusile.frontends.onnx.importer  # noqa: F401 - it fills the table
    from fusile.frontends.onnx.reader import has_standard_function
    from fusile.frontends.onnx.registry import IMPORTERS

    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    with_bodies = {kind for kind in standard if has_standard_function(kind, onnx.defs.onnx_opset_version())}
    return sorted(with_bodies | {kind for _, kind in IMPORTERS})
