"""What a model holds, without compiling it."""

from collections import Counter
from dataclasses import dataclass

from fusile.frontend.graph import Model
from fusile.frontend.importer import unsupported_operators
from fusile.ir.inputs import TensorInfo


@dataclass(frozen=True)
class Summary:
    inputs: dict[str, str]
    outputs: dict[str, str]  # as declared
    opsets: dict[str, int]
    weight_bytes: int
    operators: dict[str, int]
    unsupported: list[str]


def _described(tensors: tuple[TensorInfo, ...]) -> dict[str, str]:
    return {name: str(shape) for name, shape in tensors}


def summarize(model: Model) -> Summary:
    graph = model.graph
    nodes = list(graph.all_nodes())
    domains = {node.domain for node in nodes}
    return Summary(
        _described(graph.inputs),
        _described(graph.outputs),
        {domain or "ai.onnx": version for domain, version in model.opsets.items() if domain in domains},
        sum(weight.nbytes for weight in graph.weights.values()),
        dict(Counter(node.full_kind for node in nodes).most_common()),
        unsupported_operators(model),
    )
