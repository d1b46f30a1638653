"""Leaving one node to PyTorch, between Fusile's kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from fusile.builder.value import Value, from_sizes
from fusile.errors import FusileError
from fusile.frontends.torch.site import Site, traced
from fusile.frontends.torch.tensors import element_type, memory_order, to_array, to_tensor
from fusile.ir.dims import Dim, Expr
from fusile.ir.dtypes import BOOL, FLOAT64, INT64, Array
from fusile.ir.shape import Shape, TupleShape
from fusile.ops.declared import Declared
from fusile.ops.views import inverse_order

NUMBER_TYPES = {torch.SymInt: INT64, torch.SymFloat: FLOAT64, torch.SymBool: BOOL}


@dataclass(frozen=True)
class _Operand:
    place: int
    device: torch.device | None = None  # None for a Python number
    order: tuple[int, ...] = ()  # of the array's axes, so that PyTorch gets the layout that it would have in eager mode

    def taken_from(self, arrays: Sequence[Array]) -> Any:
        if self.device is None:
            return arrays[self.place].item()
        return to_tensor(np.asarray(arrays[self.place], order="C")).to(self.device).permute(inverse_order(self.order))


@dataclass(frozen=True, eq=False, repr=False)
class _Call:
    target: Any
    arguments: Any  # the positional and the named ones, with an `_Operand` for whatever is computed
    results: Sequence[int]  # which leaves of what it returns are wanted

    def __repr__(self) -> str:
        return repr(str(self.target))


@dataclass(frozen=True, kw_only=True)
class TorchCall(Declared):
    """Its results are a tuple. It has no name in the registry, so that no file can call into PyTorch."""

    call: _Call
    mnemonic = "pytorch"
    pure = False  # it may draw random numbers

    @property
    def essential(self) -> bool:
        return True

    def evaluate(self, *operands: Array) -> tuple[Array, ...]:
        args, kwargs = tree_map_only(_Operand, lambda operand: operand.taken_from(operands), self.call.arguments)
        try:
            with torch.no_grad():
                leaves = tree_leaves(self.call.target(*args, **kwargs))
        except (RuntimeError, IndexError, ValueError) as error:
            raise FusileError(str(error).rstrip(".")) from error
        wanted = (leaves[at] for at in self.call.results)
        return tuple(np.array(to_array(x) if isinstance(x, torch.Tensor) else x, order="C") for x in wanted)


def call_pytorch(site: Site, wanted: Sequence[bool]) -> list[Value | None]:
    """The leaves of the node's result, as far as they are `wanted`."""
    operands: list[Value] = []

    def operand(value: Any, example: Any) -> Any:
        if not isinstance(value, Value | Expr):
            return value
        value = value if isinstance(value, Value) else from_sizes(value)
        if not isinstance(example, torch.Tensor):
            operands.append(value)
            return _Operand(len(operands) - 1)
        operands.append(value.transpose(*(order := memory_order(example))))
        return _Operand(len(operands) - 1, example.device, order)

    def argument(node: torch.fx.Node) -> Any:
        value = site.argument(node)
        return tree_map(operand, value, traced(node)) if isinstance(value, list) else operand(value, traced(node))

    def shape(leaf: Any) -> Shape:
        if not isinstance(leaf, torch.Tensor):
            return Shape(NUMBER_TYPES[type(leaf)])
        dims = [Dim() if site.symbols.unknown(size) else site.symbols.size(site, size) for size in leaf.shape]
        return Shape(element_type(leaf), dims)

    node, leaves = site.node, tree_leaves(traced(site.node))
    places = [at for at, keep in enumerate(wanted) if keep]
    call = _Call(node.target, map_arg((node.args, node.kwargs), argument), places)
    parts = iter(
        site.declare(partial(TorchCall, call=call), TupleShape(*(shape(leaves[at]) for at in places)), *operands).parts
    )
    return [next(parts) if keep else None for keep in wanted]
