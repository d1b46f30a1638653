"""An ONNX model as plain data. It holds no guess about sizes, so every variant of a program starts from it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fusile.errors import FusileError
from fusile.ir.dtypes import Array
from fusile.ir.inputs import TensorInfo
from fusile.ir.lazy import cached_property
from fusile.ir.module import Origin

CLASSICAL = "ai.onnx.ml"  # in this domain, attributes that are lists are arrays
MICROSOFT = "com.microsoft"


@dataclass(frozen=True)
class AttributeReference:
    """In a function's body, an attribute of the call."""

    name: str


@dataclass(frozen=True, eq=False)
class Node:
    domain: str  # "" is ONNX's own
    kind: str
    name: str
    inputs: tuple[str, ...]  # "" stands for one that is left out
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    overload: str = ""

    @property
    def full_kind(self) -> str:
        return f"{self.domain}.{self.kind}" if self.domain else self.kind

    @property
    def origin(self) -> Origin:
        return Origin(self.kind, self.name or next(iter(self.outputs), ""))

    @property
    def subgraphs(self) -> list[Graph]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)]

    @property
    def reads(self) -> list[str]:
        """The inputs, and what the subgraphs take from outside."""
        return [*filter(None, self.inputs), *(name for graph in self.subgraphs for name in graph.captures)]


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]  # as declared, which is only a hint
    nodes: tuple[Node, ...]
    weights: Mapping[str, Array] = field(default_factory=dict)

    @cached_property
    def defined(self) -> frozenset[str]:
        made = (name for node in self.nodes for name in node.outputs)
        return frozenset([*self.weights, *(name for name, _ in self.inputs), *made])

    @cached_property
    def captures(self) -> tuple[str, ...]:
        read = [*(name for node in self.nodes for name in node.reads), *(name for name, _ in self.outputs)]
        return tuple(dict.fromkeys(name for name in read if name not in self.defined))

    @cached_property
    def schedule(self) -> list[Node]:
        """The nodes that the outputs need, each after its operands and otherwise in the file's order."""
        makers: dict[str, Node] = {}
        for node in self.nodes:
            for name in filter(None, node.outputs):
                if makers.setdefault(name, node) is not node:
                    raise FusileError(
                        f"The tensor {name!r} is given twice, by {makers[name].origin} and {node.origin}."
                    )
        needed = set(_operands_first([makers[name] for name, _ in self.outputs if name in makers], makers))
        return _operands_first([node for node in self.nodes if node in needed], makers)

    def all_nodes(self) -> Iterator[Node]:
        """The schedule, and those of all subgraphs."""
        for node in self.schedule:
            yield node
            for graph in node.subgraphs:
                yield from graph.all_nodes()

    def with_outputs(self, outputs: Iterable[TensorInfo]) -> Graph:
        return replace(self, outputs=tuple(outputs))


def _operands_first(roots: list[Node], makers: Mapping[str, Node]) -> list[Node]:
    done: dict[Node, None] = {}
    open_: set[Node] = set()
    pending = [(node, False) for node in reversed(roots)]
    while pending:
        node, expanded = pending.pop()
        if expanded:
            done[node] = None
        elif node not in done:
            if node in open_:
                raise FusileError(f"The graph has a cycle: {node.origin} depends on its own result.")
            open_.add(node)
            pending.append((node, True))
            pending.extend((makers[name], False) for name in reversed(node.reads) if name in makers)
    return list(done)


@dataclass(frozen=True, eq=False)
class Function:
    body: Graph
    opsets: Mapping[str, int]
    defaults: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Model:
    graph: Graph
    opsets: Mapping[str, int]
    functions: Mapping[tuple[str, str, str], Function]  # by domain, name and overload
    metadata: Mapping[str, str]
    header: Mapping[str, Any] = field(default_factory=dict)  # who made it, and what it says of itself
    overridable: tuple[TensorInfo, ...] = ()  # the weights that it lists as inputs too

    def function_for(self, node: Node) -> Function | None:
        return self.functions.get((node.domain, node.kind, node.overload))
