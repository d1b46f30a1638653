"""Walking a graph, node by node, to build a program."""

from __future__ import annotations

import importlib
import pkgutil
from collections import ChainMap
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fusile.builder.value import Value, apply, constant
from fusile.errors import FusileError
from fusile.frontends.onnx import operators, reader
from fusile.frontends.onnx.graph import AttributeReference, Function, Graph, Model, Node
from fusile.frontends.onnx.limits import NodeCounter, OverLimit, check_limits
from fusile.frontends.onnx.registry import find_importer
from fusile.frontends.onnx.site import Site
from fusile.frontends.onnx.subgraph import Subgraph
from fusile.ir.dtypes import Array
from fusile.ir.evaluate import evaluate, evaluate_constant
from fusile.ir.guards import NeedsExample, WrongGuess
from fusile.ir.inputs import TensorInfo, bind_sizes
from fusile.ir.module import Instruction, Module, Origin
from fusile.ir.op import make_op
from fusile.ir.program import Program
from fusile.ir.shape import CompoundShape, Dims, Shape
from fusile.ops.custom import is_registered

for _family in pkgutil.iter_modules(operators.__path__):
    importlib.import_module(f"{operators.__name__}.{_family.name}")


def import_model(
    model: Model,
    inputs: Sequence[TensorInfo],
    pinned: Mapping[str, int] | None = None,
    example: Sequence[Any] | None = None,
) -> Program:
    """The model as a program that takes `inputs`.

    `pinned` fixes sizes that depend on data. `example` holds one call's inputs, for values that decide a rank or
    an axis; without it, such a value raises NeedsExample.
    """
    program = Program()
    scope = Scope(model, inputs, program.main, model.opsets, pinned or {}, example)
    values = [Value(program.main.add_parameter(name, shape)) for name, shape in inputs]
    scope.finish(scope.run(model.graph, values))
    program.output_names = [name for name, _ in model.graph.outputs]
    return program


def check_supported(model: Model) -> None:
    if missing := unsupported_operators(model):
        raise FusileError(f"The model needs operators that Fusile lacks: {', '.join(missing)}.")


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
    return kind in ("Identity", "Loop") or "Sequence" in kind or kind.startswith("Optional")


def _custom_name(node: Node) -> str | None:
    return next(filter(is_registered, (node.full_kind, node.kind)), None) if node.domain else None


@dataclass
class Scope:
    """The names of one graph or function body, and the module that its nodes go into."""

    model: Model
    signature: Sequence[TensorInfo]
    module: Module
    opsets: Mapping[str, int]
    pinned: Mapping[str, int]
    example: Sequence[Any] | None
    read_sizes: dict[Hashable, Dims] = field(default_factory=dict)
    values: ChainMap[str, Value | None] = field(default_factory=ChainMap)
    attributes: Mapping[str, Any] = field(default_factory=dict)  # of the function call that is being expanded
    origin: Origin | None = None  # of that call, if the function is ONNX's own
    path: str = ""
    outermost: bool = True
    imported: NodeCounter = field(default_factory=NodeCounter)  # by all scopes together
    answers: dict[Hashable, Array] = field(default_factory=dict)  # that `peek` gave, in all scopes

    def run(self, graph: Graph, inputs: Sequence[Value | None], wanted: Sequence[bool] | None = None) -> list[Any]:
        if wanted:
            graph = graph.with_outputs(output for output, keep in zip(graph.outputs, wanted, strict=False) if keep)
        self.values.update({name: constant(data) for name, data in graph.weights.items()})
        self.values.update(
            {name: inputs[at] if at < len(inputs) else None for at, (name, _) in enumerate(graph.inputs)}
        )
        self.imported.add(len(graph.schedule))
        for node in graph.schedule:
            self._import(node)
        if not all(name for name, _ in graph.outputs):
            raise FusileError("An output of the graph has no name.")
        results = (self._lookup(name) for name, _ in graph.outputs)
        return [next(results, None) if keep else None for keep in wanted] if wanted else list(results)

    def finish(self, results: Sequence[Value]) -> None:
        self.module.add_return([self.module.insert(result.instruction) for result in results])
        self.module.remove_unread()

    def _lookup(self, name: str) -> Value | None:
        if name and name not in self.values:
            raise FusileError(f"No node, input or weight gives the tensor {name!r}")
        return self.values[name] if name else None

    def _import(self, node: Node) -> None:
        attributes = {
            key: self.attributes.get(value.name) if isinstance(value, AttributeReference) else value
            for key, value in node.attributes.items()
        }
        node = replace(node, attributes={key: value for key, value in attributes.items() if value is not None})
        site = Site(self, node, self.origin or node.origin, self.path + next(filter(None, node.outputs), ""))
        try:
            results = self._dispatch(site, [self._lookup(name) for name in node.inputs])
            for index, name in enumerate(node.outputs):
                if name:
                    if (result := results[index] if index < len(results) else None) is None:
                        raise FusileError(f"it has no output {index}")
                    result = site.abbreviate(site.pin(result))
                    self.values[name] = result if result.sizes is not None else site.emit(result)
        except (NeedsExample, WrongGuess, OverLimit):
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

    def _nested(self, site: Site, **changes: Any) -> Scope:
        return replace(self, **{"path": f"{site.path}/", "values": ChainMap(), **changes})

    def _call(self, site: Site, function: Function, inputs: list[Value | None], origin: Origin | None) -> list[Any]:
        attributes = {**function.defaults, **site.node.attributes}
        scope = self._nested(site, opsets={**self.opsets, **function.opsets}, attributes=attributes, origin=origin)
        return scope.run(function.body, inputs, wanted=[bool(name) for name in site.node.outputs])

    def inline(self, site: Site, graph: Graph, inputs: Sequence[Value], label: str) -> list[Value]:
        return self._nested(site, values=self.values.new_child(), path=f"{site.path}/{label}/").run(graph, inputs)

    def subgraph(self, site: Site, inputs: Sequence[Shape], graph: Graph | None, label: str) -> Subgraph:
        scope = replace(self, module=Module(), read_sizes={}, values=ChainMap(), outermost=False)
        body = Subgraph(Site(scope, site.node, site.origin, f"{site.path}/{label}"))
        for shape in inputs:
            body.add_input(shape)
        for name in graph.captures if graph else ():
            scope.values[name] = (outer := self._lookup(name)) and body.capture(outer)
        return body

    def input_sizes(self, site: Site) -> Mapping[str, int]:
        """The values that the inputs' symbols have in the present call."""
        if self.example is None:
            raise NeedsExample(f"{site.origin} needs sizes that are known only in a call.")
        sizes: dict[str, int] = {}
        bind_sizes(self.signature, self.example, sizes)
        return sizes

    def peek(self, instruction: Instruction, question: Hashable) -> tuple[Array, bool]:
        """The instruction's value, and whether another call may give another.

        Inside a body it is a guess: the answer that the same `question` got in a step that was inlined.
        """
        if (data := evaluate_constant(instruction)) is not None:
            return data, False
        if not self.outermost:
            if question in self.answers:
                return self.answers[question], True
            raise FusileError("a value that decides a rank or an axis is known only while a subgraph runs")
        if self.example is None:
            raise NeedsExample(f"{instruction.describe()} decides a rank or an axis, but is known only in a call.")
        seen: dict[bool, Any] = {}
        evaluate(self.module, self.example, observe=lambda at, value, _: seen.setdefault(at is instruction, value))
        self.answers[question] = np.array(seen[True])
        return self.answers[question], True
