"""What a model holds, without compiling it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from fusile.api import import_pytorch, is_pt2
from fusile.frontends.onnx.graph import Model
from fusile.frontends.onnx.importer import unsupported_operators
from fusile.frontends.onnx.reader import read_model
from fusile.ir.builtins import Literal, Parameter, Return
from fusile.ir.inputs import TensorInfo
from fusile.runtime.sources import OnnxSource, ProgramSource
from fusile.storage.saved import SavedSource, is_saved, open_saved


@dataclass(frozen=True)
class Summary:
    inputs: dict[str, str]
    outputs: dict[str, str]  # as declared
    opsets: dict[str, int]
    weight_bytes: int
    operators: dict[str, int]
    unsupported: list[str]


def _described(tensors: Iterable[TensorInfo]) -> dict[str, str]:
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


def summarize_saved(saved: SavedSource) -> Summary:
    """With the inputs as they were narrowed for compiling."""
    inputs = _described(saved.inputs)
    if isinstance(source := saved.opened(), OnnxSource):
        return replace(summarize(source.model), inputs=inputs)
    return replace(summarize_program(source), inputs=inputs)


def summarize_program(source: ProgramSource) -> Summary:
    ops = [at.op for at in source.main]
    counts = Counter(op.name for op in ops if not isinstance(op, Literal | Parameter | Return))
    weight_bytes = sum(op.data.nbytes for op in ops if isinstance(op, Literal))
    inputs, outputs = _described(source.inputs), _described(source.outputs)
    return Summary(inputs, outputs, {}, weight_bytes, dict(counts.most_common()), [])


def summarize_file(path: Path) -> Summary:
    if is_saved(path):
        return summarize_saved(open_saved(path))
    return summarize_program(ProgramSource(import_pytorch(path))) if is_pt2(path) else summarize(read_model(path))
