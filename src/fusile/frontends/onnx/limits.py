"""How deep and how large a model may be, once its functions are expanded."""

from typing import NamedTuple

from fusile.builder.limits import OverLimit, check_count
from fusile.errors import FusileError
from fusile.frontends.onnx.graph import Function, Graph, Model

MAX_NESTING = 32  # of subgraphs and functions together


def check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise OverLimit(f"Subgraphs and functions are nested more than {MAX_NESTING} deep.")


class _Extent(NamedTuple):
    nodes: int
    depth: int


def check_limits(model: Model) -> None:
    """Looks at each function once, however often it is called. Refuses those that call themselves."""
    _measure(model, model.graph, 0, {})


def _measure(model: Model, graph: Graph, depth: int, functions: dict[Function, _Extent | None]) -> _Extent:
    """A function's extent is None while its body is being measured."""
    check_depth(depth)
    inner: list[_Extent] = []
    for node in graph.schedule:
        inner += (_measure(model, subgraph, depth + 1, functions) for subgraph in node.subgraphs)
        if function := model.function_for(node):
            if function not in functions:
                functions[function] = None
                functions[function] = _measure(model, function.body, depth + 1, functions)
            if (extent := functions[function]) is None:
                raise FusileError(f"The function {node.full_kind} is recursive, which ONNX does not allow.")
            inner.append(extent)
    whole = _Extent(len(graph.schedule) + sum(x.nodes for x in inner), max((x.depth + 1 for x in inner), default=0))
    check_depth(depth + whole.depth)
    check_count(whole.nodes)
    return whole
