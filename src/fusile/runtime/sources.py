"""Where an engine gets a program from: once for the declared shapes, and again when a call breaks a guess."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from fusile.errors import FusileError
from fusile.frontends.onnx.graph import Model
from fusile.ir.builtins import Parameter
from fusile.ir.dims import Dim
from fusile.ir.dtypes import STRING
from fusile.ir.inputs import TensorInfo, UnrankedShape
from fusile.ir.op import Op
from fusile.ir.program import Program
from fusile.ir.shape import Shape


class Source(Protocol):
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    trusts_names: bool  # whether it is an error if dimensions of one name differ
    outline: Model | None  # the ONNX model's declarations and metadata, without its nodes and weights

    def build(self, inputs: Sequence[TensorInfo], pinned: Mapping[str, int], example: Sequence[Any] | None) -> Program:
        """A new program for these inputs, with the `pinned` symbols fixed. See `import_model`."""


def _check_outputs(wanted: Sequence[str], known: Sequence[str] | frozenset[str]) -> None:
    if isinstance(wanted, str) or not wanted:
        raise FusileError(f"`outputs` is a list of one or more names, not {wanted!r}.")
    if unknown := [name for name in wanted if name not in known]:
        raise FusileError(f"The model has no tensor called {' or '.join(map(repr, unknown))}.")


class OnnxSource:
    trusts_names = False  # real files use one name for two sizes

    def __init__(self, model: Model, outputs: Sequence[str] | None = None) -> None:
        graph = model.graph
        if outputs is not None:
            _check_outputs(outputs, graph.defined)
            declared = dict(graph.outputs)
            graph = graph.with_outputs(TensorInfo(name, declared.get(name, UnrankedShape(STRING))) for name in outputs)
        self.model = replace(model, graph=graph)
        self.inputs = [TensorInfo(name, shape.named_after(name)) for name, shape in graph.inputs]
        self.outputs = list(graph.outputs)
        self.outline: Model | None = replace(model, graph=replace(graph, nodes=(), weights={}), functions={})

    def build(self, inputs: Sequence[TensorInfo], pinned: Mapping[str, int], example: Sequence[Any] | None) -> Program:
        from fusile.frontends.onnx.importer import import_model

        return import_model(self.model, inputs, pinned, example)


class ProgramSource:
    trusts_names = True
    outline: Model | None = None

    def __init__(self, program: Program, outputs: Sequence[str] | None = None) -> None:
        if not any(program.main):
            raise FusileError("The program is empty.")
        program.check_sizes()
        self.main = program.main.copy()  # the user may go on editing theirs
        self.inputs = [TensorInfo(name, _storable(shape)) for name, shape in program.inputs]
        self.outputs = program.outputs
        if outputs is not None:
            _check_outputs(outputs, names := [name for name, _ in self.outputs])
            chosen = [names.index(name) for name in outputs]
            self.main.set_inputs(self.main.seal(), [self.main.results[index] for index in chosen])
            self.outputs = [self.outputs[index] for index in chosen]

    def build(self, inputs: Sequence[TensorInfo], pinned: Mapping[str, int], example: Sequence[Any] | None) -> Program:
        shapes = dict(inputs)
        pairs = (zip(old.dims, shapes[name].dims, strict=True) for name, old in self.inputs)
        sizes = {old.name: new for dims in pairs for old, new in dims if isinstance(old, Dim) and old != new}

        def fitted(op: Op) -> Op:
            return replace(op, shape=shapes[op.label]) if isinstance(op, Parameter) else op

        program = Program(self.main.copy(fitted, sizes))
        program.output_names = [name for name, _ in self.outputs]
        return program


def _storable(shape: Shape) -> Shape:
    """A caller's array can be put in any packed layout, but not in one whose elements overlap."""
    return shape if shape.packed else shape.as_standard()
