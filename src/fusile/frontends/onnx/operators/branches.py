"""If."""

from functools import partial

from fusile.builder.value import Value
from fusile.errors import FusileError
from fusile.frontends.onnx.graph import Graph
from fusile.frontends.onnx.registry import imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dtypes import BOOL
from fusile.ir.guards import Guard
from fusile.ir.shape import Shape, TupleShape
from fusile.ops.containers import covering
from fusile.ops.control import Branch


def as_condition(value: Value) -> Value:
    if value.dtype != BOOL:
        raise FusileError(f"a condition is a boolean, not {value.shape}")
    return value.reshape()


@imports("If")
def if_(site: Site, condition: Value, *, then_branch: Graph, else_branch: Graph) -> list[Value]:
    """Where one instruction cannot hold both branches, a variant holds the one that its calls take."""
    condition = as_condition(condition)
    if len(then_branch.outputs) != len(else_branch.outputs):
        raise FusileError(f"its branches have {len(then_branch.outputs)} and {len(else_branch.outputs)} outputs")

    def both(label: str) -> list[Value]:
        then, otherwise = site.subgraph([], then_branch, "then"), site.subgraph([], else_branch, "else")
        shapes: list[list[Shape]] = [
            body.finish(_taken(body.site, graph)) for body, graph in ((then, then_branch), (otherwise, else_branch))
        ]
        branch = partial(Branch, then.module, otherwise.module, label=label)
        result = TupleShape(*map(covering, *shapes))
        return site.declare(branch, result, condition, *then.captures, *otherwise.captures).parts

    if condition.data is None and (results := site.closed(both)):
        return results
    return _taken(site, then_branch if site.constant(condition) else else_branch)


def _taken(site: Site, branch: Graph) -> list[Value]:
    for name, declared in site.names.placeholders.get(branch, ()):
        value = site.names.lookup(name)
        assert value
        for given, dim in zip(value.dims, declared.dims, strict=True):
            site.assume(Guard(given, "==", dim))
        site.names.define(name, value.reshape(*declared.dims))
    return site.inline(branch)
