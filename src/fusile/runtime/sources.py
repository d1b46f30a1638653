"""Where an engine gets a program from: once for the declared shapes, and again when a call breaks a guess."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from fusile.errors import FusileError
from fusile.frontends.onnx.graph import Model
from fusile.ir.builtins import Parameter
from fusile.ir.dims import Dim
from fusile.ir.dtypes import STRING, Array
from fusile.ir.evaluate import read_only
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

    def weights(self) -> Mapping[str, Array]:
        """By name. Any of them can be among the inputs of `build` too, after the others."""


def with_overridable(source: Source, names: Iterable[str]) -> list[TensorInfo]:
    """The inputs, and then these weights. Each is as the model declares it among its inputs, or else as it is."""
    if not (added := [name for name in dict.fromkeys(names) if name not in dict(source.inputs)]):
        return source.inputs
    weights, declared = source.weights(), dict(source.outline.overridable) if source.outline else {}
    if unknown := [name for name in added if name not in weights]:
        listed = f" It lists {list(declared)[:8]} as inputs." if declared else ""
        raise FusileError(f"The model has no initializer called {' or '.join(map(repr, unknown))}.{listed}")
    shapes = (declared.get(name, Shape(weights[name].dtype, weights[name].shape)) for name in added)
    return [*source.inputs, *(TensorInfo(name, x.named_after(name)) for name, x in zip(added, shapes, strict=True))]


def overridden(source: Source, inputs: Sequence[TensorInfo]) -> list[str]:
    """The inputs that are weights of the model."""
    return [name for name, _ in inputs[len(source.outline.graph.inputs) :]] if source.outline else []


def defaults_of(source: Source, inputs: Sequence[TensorInfo]) -> dict[str, Array]:
    """Copies, so that the other weights need not stay in memory."""
    weights = source.weights() if (names := overridden(source, inputs)) else {}
    return {name: read_only(np.array(weights[name], order="C")) for name in names}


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

        model = replace(self.model, graph=replace(self.model.graph, inputs=tuple(inputs)))
        return import_model(model, inputs, pinned, example)

    def weights(self) -> Mapping[str, Array]:
        return self.model.graph.weights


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

    def weights(self) -> Mapping[str, Array]:
        return {}  # literals have no names


def _storable(shape: Shape) -> Shape:
    """A caller's array can be put in any packed layout, but not in one whose elements overlap."""
    return shape if shape.packed else shape.as_standard()
