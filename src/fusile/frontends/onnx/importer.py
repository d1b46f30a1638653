"""Walking a graph, node by node, to build a program."""

from __future__ import annotations

import importlib
import pkgutil
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fusile.builder.value import Value, apply, constant
from fusile.builder.workspace import INTERRUPTIONS, Workspace, build_program
from fusile.errors import FusileError
from fusile.frontends.onnx import operators, reader
from fusile.frontends.onnx.graph import AttributeReference, Function, Graph, Model, Node
from fusile.frontends.onnx.limits import check_limits
from fusile.frontends.onnx.placeholders import Placeholders, with_placeholders
from fusile.frontends.onnx.registry import find_importer
from fusile.frontends.onnx.site import Site
from fusile.ir.inputs import TensorInfo
from fusile.ir.module import Origin
from fusile.ir.op import make_op
from fusile.ir.program import Program
from fusile.ir.shape import CompoundShape
from fusile.ops.custom import is_registered
from fusile.progress import report

_FOR_ONE_MACHINE = ("com.microsoft.nchwc.", "com.ms.internal.nhwc.")

for _family in pkgutil.iter_modules(operators.__path__):
    importlib.import_module(f"{operators.__name__}.{_family.name}")


def import_model(
    model: Model,
    inputs: Sequence[TensorInfo],
    pinned: Mapping[str, int] | None = None,
    example: Sequence[Any] | None = None,
) -> Program:
    """The model as a program that takes `inputs`. See `build_program`."""
    inputs, placeholders = with_placeholders(model.graph, inputs)

    def build(workspace: Workspace, values: list[Value]) -> list[Value]:
        return Scope(model, workspace, model.opsets, placeholders=placeholders).run(model.graph, values)

    program = build_program(build, inputs, pinned or {}, example)
    program.output_names = [name for name, _ in model.graph.outputs]
    return program


def check_supported(model: Model) -> None:
    missing = unsupported_operators(model)
    if any(kind.startswith(_FOR_ONE_MACHINE) for kind in missing):
        raise FusileError(
            "ONNX Runtime has laid this model out for one kind of processor (nchwc or nhwc operators). "
            "Use the original file, or save it again at the optimization level ORT_ENABLE_EXTENDED."
        )
    if missing:
        cure = " A newer onnx package may bring them." * reader.predates(model.opsets.get("", 0))
        raise FusileError(f"The model needs operators that Fusile lacks: {', '.join(missing)}.{cure}")


def unsupported_operators(model: Model) -> list[str]:
    """Refuses a model that is past the limits."""
    check_limits(model)
    missing: set[str] = set()
    checked: set[Function] = set()
    pending = [(model.graph, model.opsets)]
    while pending:
        graph, opsets = pending.pop()
        for node in graph.all_nodes():
            opset = opsets.get(node.domain, 0)
            if function := model.function_for(node):
                if function not in checked:
                    checked.add(function)
                    pending.append((function.body, {**opsets, **function.opsets}))
            elif not (
                _custom_name(node)
                or find_importer(node.domain, node.kind, opset)
                or (not node.domain and reader.has_standard_function(node.kind, opset))
            ):
                missing.add(node.full_kind)
    return sorted(missing)


def _takes_containers(kind: str) -> bool:
    return (
        kind in ("Identity", "Loop", "CastMap", "DictVectorizer") or "Sequence" in kind or kind.startswith("Optional")
    )


def _custom_name(node: Node) -> str | None:
    return next(filter(is_registered, (node.full_kind, node.kind)), None) if node.domain else None


@dataclass
class Scope:
    """The names of one graph or function body, and the module that its nodes go into."""

    model: Model
    workspace: Workspace
    opsets: Mapping[str, int]
    values: ChainMap[str, Value | None] = field(default_factory=ChainMap)
    attributes: Mapping[str, Any] = field(default_factory=dict)  # of the function call that is being expanded
    origin: Origin | None = None  # of that call, if the function is ONNX's own
    path: str = ""
    placeholders: Placeholders = field(default_factory=dict)

    def run(self, graph: Graph, inputs: Sequence[Value | None], wanted: Sequence[bool] | None = None) -> list[Any]:
        if wanted:
            graph = graph.with_outputs(output for output, keep in zip(graph.outputs, wanted, strict=False) if keep)
        self.values.update({name: constant(data) for name, data in graph.weights.items()})
        self.values.update(
            {name: inputs[at] if at < len(inputs) else None for at, (name, _) in enumerate(graph.inputs)}
        )
        self.workspace.attempt.imported.add(len(graph.schedule))
        for node in graph.schedule:
            report(f"importing {node.origin}")
            self._import(node)
        if not all(name for name, _ in graph.outputs):
            raise FusileError("An output of the graph has no name.")
        results = (self.lookup(name) for name, _ in graph.outputs)
        return [next(results, None) if keep else None for keep in wanted] if wanted else list(results)

    def lookup(self, name: str) -> Value | None:
        if name and name not in self.values:
            raise FusileError(f"No node, input or weight gives the tensor {name!r}")
        return self.values[name] if name else None

    def define(self, name: str, value: Value | None) -> None:
        self.values[name] = value

    def of_body(self, workspace: Workspace) -> Scope:
        return replace(self, workspace=workspace, values=ChainMap())

    def inline(self, graph: Graph, inputs: Sequence[Value], path: str) -> list[Value]:
        return replace(self, values=self.values.new_child(), path=path).run(graph, inputs)

    def _import(self, node: Node) -> None:
        attributes = {
            key: self.attributes.get(value.name) if isinstance(value, AttributeReference) else value
            for key, value in node.attributes.items()
        }
        node = replace(node, attributes={key: value for key, value in attributes.items() if value is not None})
        path = self.path + next(filter(None, node.outputs), "")
        site = Site(self.workspace, self.origin or node.origin, path, self, node)
        try:
            results = self._dispatch(site, [self.lookup(name) for name in node.inputs])
            for index, name in enumerate(node.outputs):
                if name:
                    if (result := results[index] if index < len(results) else None) is None:
                        raise FusileError(f"it has no output {index}")
                    self.define(name, site.finish(result))
        except INTERRUPTIONS:
            raise
        except (FusileError, ValueError, TypeError, IndexError, KeyError, ArithmeticError, AttributeError) as error:
            cause = str(error) if isinstance(error, FusileError) else f"it is malformed ({error})"
            raise FusileError(cause if self.origin else f"{node.origin}: {cause.rstrip('.')}.") from error

    def _dispatch(self, site: Site, inputs: list[Value | None]) -> Sequence[Value | None]:
        node = site.node
        if function := self.model.function_for(node):
            if len(inputs) > len(function.body.inputs):
                raise FusileError(f"the function takes {len(function.body.inputs)} inputs, not {len(inputs)}")
            return self._call(site, function, inputs, self.origin)
        for value in inputs:
            if value and isinstance(value.shape, CompoundShape) and not _takes_containers(node.kind):
                raise FusileError(f"it takes tensors, not {value.shape}")
        if name := _custom_name(node):
            settings = {
                key: value.tolist() if isinstance(value, np.ndarray) else value
                for key, value in node.attributes.items()
            }
            return [apply(make_op(name, **settings), *filter(None, inputs))]
        if importer := find_importer(node.domain, node.kind, site.opset):
            results = importer(site, inputs)
            return [results] if isinstance(results, Value) else results
        if not reader.has_standard_function(node.kind, site.opset):
            raise FusileError(f"it needs the operator {node.kind}, which Fusile lacks")
        shapes = [value.shape if value else None for value in inputs]
        return self._call(site, reader.standard_function(node, site.opset, shapes), inputs, site.origin)

    def _call(self, site: Site, function: Function, inputs: list[Value | None], origin: Origin | None) -> list[Any]:
        opsets, attributes = {**self.opsets, **function.opsets}, {**function.defaults, **site.node.attributes}
        scope = Scope(self.model, self.workspace, opsets, ChainMap(), attributes, origin, f"{site.path}/")
        return scope.run(function.body, inputs, wanted=[bool(name) for name in site.node.outputs])
