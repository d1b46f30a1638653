"""Inputs that only one branch of an If reads.

A call that takes the other branch passes any array for them: a merged decoder gets empty caches with its first token.
So what their dimensions' names say of other inputs is assumed only inside the branch.
"""

from collections import defaultdict
from collections.abc import Sequence

from fusile.frontends.onnx.graph import Graph
from fusile.ir.dims import Dim, Size
from fusile.ir.inputs import TensorInfo
from fusile.ir.shape import Shape

Placeholders = dict[Graph, list[TensorInfo]]
"""For each branch, the inputs that have their declared shapes only there."""


def with_placeholders(graph: Graph, inputs: Sequence[TensorInfo]) -> tuple[list[TensorInfo], Placeholders]:
    """The inputs, in which a branch has names of its own for the dimensions that it shares with the others."""
    branch_of = _sole_branches(graph)
    owners: dict[Size, Graph | None] = {}
    for name, shape in sorted(inputs, key=lambda each: each.name in branch_of):
        for dim in shape.dims:
            owners.setdefault(dim, branch_of.get(name))
    numbers = {branch: number for number, branch in enumerate(dict.fromkeys(branch_of.values()))}
    shapes, placeholders = dict(inputs), Placeholders()
    for name, shape in inputs:
        if (branch := branch_of.get(name)) and type(shape) is Shape:
            shared = [dim for dim in shape.dims if isinstance(dim, Dim) and dim.name and owners[dim] is not branch]
            if own := {x.name: Dim(f"{x.name}?{numbers[branch]}", min=x.min, max=x.max) for x in shared}:
                shapes[name] = shape.substituted(own)
                placeholders.setdefault(branch, []).append(TensorInfo(name, shape))
    return [TensorInfo(name, shapes[name]) for name, _ in inputs], placeholders


def _sole_branches(graph: Graph) -> dict[str, Graph]:
    """For each tensor that a branch of an outermost If reads, and nothing else, that branch."""
    readers = defaultdict[str, set[Graph]](set, {name: {graph} for name, _ in graph.outputs})
    for node in graph.schedule:
        branches = node.subgraphs if node.full_kind == "If" else []
        for name in node.inputs if branches else node.reads:
            readers[name].add(graph)
        for branch in branches:
            for name in branch.captures:
                readers[name].add(branch)
    return {name: places.pop() for name, places in readers.items() if len(places) == 1 and graph not in places}
