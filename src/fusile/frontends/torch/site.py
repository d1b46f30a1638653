"""What an importer knows of its node. Tracing has already found the types and sizes of the results."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch.utils._pytree import tree_leaves

from fusile.builder.context import Context
from fusile.builder.value import Value, constant, from_sizes
from fusile.errors import FusileError
from fusile.frontends.torch.symbols import SYMBOLIC, Symbols
from fusile.frontends.torch.tensors import as_type, element_type
from fusile.ir.dims import Expr
from fusile.ir.dtypes import BOOL, INT64, DType, working_type
from fusile.ir.shape import Dims

Number: TypeAlias = Value | float | Expr  # a tensor, or what ATen calls a scalar


def traced(argument: Any) -> Any:
    """What tracing saw in its place: a tensor without data, a number, or a list of them."""
    return argument.meta.get("val") if isinstance(argument, torch.fx.Node) else argument


def operator_name(node: torch.fx.Node) -> str:
    """Tracing wraps an operator that has side effects, or that changes an operand, in another."""
    return str(next((each for each in node.args if isinstance(each, torch._ops.OpOverload)), node.target))


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def viewed(node: torch.fx.Node) -> torch.fx.Node | None:
    """The node whose memory this one's result shows, if any."""
    source = node.args[0] if node.target is operator.getitem else node
    if getattr(source.target, "is_view", False) or source.target is torch.ops.aten._unsafe_view.default:
        return source.args[0] if source is node else source
    return None


def base_of(node: torch.fx.Node) -> torch.fx.Node:
    while earlier := viewed(node):
        node = earlier
    return node


def typed(number: Number, dtype: DType) -> Value:
    if isinstance(number, complex):
        raise FusileError("it takes a complex number")
    if isinstance(number, Value):
        return number.astype(dtype)
    return from_sizes(number).astype(dtype) if isinstance(number, Expr) else constant(number, dtype)


@dataclass
class Site(Context):
    node: torch.fx.Node
    symbols: Symbols
    values: Mapping[torch.fx.Node, Any]  # of the nodes before it

    @property
    def dtype(self) -> DType:
        """Of the first result, as is `dims`."""
        return element_type(tree_leaves(traced(self.node))[0])

    @property
    def dims(self) -> Dims:
        return self.translated(tree_leaves(traced(self.node))[0].shape)

    def translated(self, sizes: Any) -> Dims:
        return tuple(self.symbols.size(self, size) for size in sizes)

    def promoted(self, *operands: Number, dtype: DType | None = None) -> list[Value]:
        """In the type that `dtype` is computed in; by default, that of the result. Only tensors are rounded to it."""
        dtype = dtype or self.dtype
        wide = INT64 if dtype == BOOL else working_type(dtype)
        return [typed(x.astype(dtype) if isinstance(x, Value) and x.rank else x, wide) for x in operands]

    def compared_type(self) -> DType:
        """The type in which the first two arguments meet."""
        a, b = (traced(argument) for argument in self.node.args[:2])
        return as_type(torch.result_type(a, b.node.pytype(1) if hasattr(b, "node") else b))

    def argument(self, node: torch.fx.Node) -> Any:
        """Arithmetic on numbers is not imported node by node: tracing has its formula."""
        if isinstance(example := traced(node), (*SYMBOLIC, int)) and not isinstance(example, bool):
            return self.symbols.translated(self, example)
        return example if isinstance(example, bool | float) else self.values[node]
