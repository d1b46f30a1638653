"""What an importer may ask about the ONNX node that it imports, beyond the inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

from fusile.builder.context import Context
from fusile.builder.subgraph import Subgraph
from fusile.builder.value import Value
from fusile.builder.workspace import Workspace
from fusile.errors import FusileError
from fusile.frontends.onnx.graph import Graph, Node
from fusile.frontends.onnx.placeholders import Placeholders
from fusile.ir.shape import Shape


class Names(Protocol):
    """The graph around a node."""

    opsets: Mapping[str, int]
    placeholders: Placeholders

    def lookup(self, name: str) -> Value | None: ...

    def define(self, name: str, value: Value | None) -> None: ...

    def of_body(self, workspace: Workspace) -> Self:
        """For a closed module, which starts without any name."""

    def inline(self, graph: Graph, inputs: Sequence[Value], path: str) -> list[Value]: ...


@dataclass
class Site(Context):
    names: Names
    node: Node

    @property
    def opset(self) -> int:
        return self.names.opsets[self.node.domain]

    def wants(self, output: int) -> bool:
        """Whether the node names this one of its outputs."""
        return output < len(self.node.outputs) and bool(self.node.outputs[output])

    def subgraph(self, inputs: Sequence[Shape], graph: Graph | None = None, label: str = "") -> Subgraph["Site"]:
        """Begins a body whose inputs have these shapes. What `graph` reads from outside is captured at once."""
        workspace = Workspace(self.workspace.attempt)
        body = Subgraph(Site(workspace, self.origin, f"{self.path}/{label}", self.names.of_body(workspace), self.node))
        for shape in inputs:
            body.add_input(shape)
        for name in graph.captures if graph else ():
            body.site.names.define(name, (outer := self.names.lookup(name)) and body.capture(outer))
        return body

    def inline(self, graph: Graph, inputs: Sequence[Value] = (), label: str = "") -> list[Value]:
        """Imports a graph right here. `label` tells apart several copies of it."""
        if len(inputs) != len(graph.inputs):
            raise FusileError(f"its subgraph takes {len(graph.inputs)} inputs, not {len(inputs)}")
        return self.names.inline(graph, inputs, f"{self.path}/{label}/")
