"""Walking a functional graph of ATen operators, node by node, to build a program."""

import importlib
import logging
import operator
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from fusile.builder.value import Value, constant, from_sizes
from fusile.builder.workspace import Attempt, Workspace
from fusile.errors import FusileError
from fusile.frontends.torch import operators
from fusile.frontends.torch.host_call import NUMBER_TYPES, call_pytorch
from fusile.frontends.torch.registry import IMPORTERS
from fusile.frontends.torch.site import Site, is_random, operator_name, traced
from fusile.frontends.torch.symbols import SYMBOLIC, Symbols
from fusile.frontends.torch.tensors import Untranslatable, element_type, memory_order, to_array
from fusile.ir.builtins import Literal, Parameter
from fusile.ir.dtypes import Array
from fusile.ir.guards import Guard
from fusile.ir.module import Origin
from fusile.ir.op import Op
from fusile.ir.program import Program
from fusile.ir.shape import Shape

for _family in pkgutil.iter_modules(operators.__path__):
    importlib.import_module(f"{operators.__name__}.{_family.name}")

_LOG = logging.getLogger("fusile")
_aten = torch.ops.aten
# Tracing has checked these, or the operators that rely on them do.
_NEEDLESS = {
    _aten._assert_tensor_metadata.default,
    _aten._assert_scalar.default,
    _aten.sym_constrain_range.default,
    _aten.sym_constrain_range_for_size.default,
}
_CHECKS = {_aten._assert_async.default, _aten._assert_async.msg, _aten._linalg_check_errors.default}


def import_graph(graph: torch.fx.Graph, results: Sequence[Node], *, guarded: bool) -> Program:
    """A program that computes `results`. Its inputs are named after the placeholders, and numbers are scalar tensors.

    If the graph is `guarded`, as Dynamo's are, calls have the strides that were traced. Then the program takes its
    inputs in those layouts, leaves out those that it does not need, and returns each result with its axes in
    `memory_order`.
    """
    walk = _Walk(guarded)
    with unset_fake_temporarily():
        needed = _needed(graph, results)
        placeholders = [node for node in graph.nodes if node.op == "placeholder"]
        for node in sorted(placeholders, key=lambda node: not isinstance(traced(node), torch.Tensor)):
            walk.add_input(node, node in needed or not guarded)
        for node in list(walk.values):
            walk.fit_input(node)
        for node in graph.nodes:
            if node in needed and node.op != "placeholder":
                walk.add(node, needed)
        walk.workspace.finish([walk.result(node) for node in results])
    return Program(walk.workspace.module)


def with_weights(program: Program, weights: Mapping[str, Array]) -> Program:
    """A copy in which these inputs are literals."""

    def bound(op: Op) -> Op:
        if isinstance(op, Parameter) and op.label in weights:
            return Literal(np.asarray(weights[op.label], None, "C"))
        return op

    main = program.main.copy(bound)
    main.parameters = {name: parameter for name, parameter in main.parameters.items() if name not in weights}
    main.remove_unread()
    return Program(main)


def _needed(graph: torch.fx.Graph, results: Sequence[Node]) -> set[Node]:
    needed = set(results)
    for node in reversed(graph.nodes):
        if (
            node.target in _CHECKS
            or is_random(node.target)
            or (node.meta.get("unbacked_bindings") and node.target not in _NEEDLESS)
        ):
            needed.add(node)
        if node in needed and not _is_arithmetic(node):
            needed.update(node.all_input_nodes)
    return needed


def _is_arithmetic(node: Node) -> bool:
    """Whether it gives a number that follows from the symbols."""
    is_number = isinstance(traced(node), (*SYMBOLIC, int, float))
    return is_number and not node.meta.get("unbacked_bindings") and node.target is not operator.getitem


class _Walk:
    def __init__(self, guarded: bool) -> None:
        self.guarded, self.symbols = guarded, Symbols(holds_at_least_two=guarded)
        # A program is not imported again, so it must do without guesses.
        self.workspace = Workspace(Attempt([], {}, None, cautious=True), outermost=True)
        self.values: dict[Node, Any] = {}

    def _site(self, node: Node) -> Site:
        return Site(self.workspace, Origin(operator_name(node), node.name), node.name, node, self.symbols, self.values)

    def add_input(self, node: Node, is_needed: bool) -> None:
        """One that is not needed may still give a symbol its value."""
        example, module = traced(node), self.workspace.module
        if isinstance(example, SYMBOLIC) and self.symbols.unknown(example):
            self.symbols.learn_scalar(
                example, Value(module.add_parameter(node.name, Shape(NUMBER_TYPES[type(example)])))
            )
        if not isinstance(example, torch.Tensor) or not (is_needed or any(map(self.symbols.unknown, example.shape))):
            return
        dims = [self.symbols.input_size(size, f"{node.name}_{axis}") for axis, size in enumerate(example.shape)]
        order = memory_order(example) if self.guarded else range(example.ndim)
        self.values[node] = Value(module.add_parameter(node.name, Shape.in_order(element_type(example), dims, order)))

    def fit_input(self, node: Node) -> None:
        """Once all symbols are known, a size such as `n + 1` is spelled as the other nodes spell it."""
        site = self._site(node)
        dims = site.translated(traced(node).shape)
        for actual, due in zip(self.values[node].dims, dims, strict=True):
            site.assume(Guard(actual, "==", due, f"an axis of the input {node.name!r} has size {{}} instead of {{}}"))
        self.values[node] = self.values[node].reshape(*dims)

    def add(self, node: Node, needed: set[Node]) -> None:
        if node.op == "get_attr":
            held = operator.attrgetter(node.target)(node.graph.owning_module)
            self.values[node] = constant(to_array(held)) if isinstance(held, torch.Tensor) else held
        elif node.target is operator.getitem:
            self.values[node] = self.values[node.args[0]][node.args[1]]
        elif not _is_arithmetic(node):
            site, (examples, nesting) = self._site(node), tree_flatten(traced(node))
            wanted = [isinstance(example, (torch.Tensor, *SYMBOLIC)) for example in examples]
            if nesting.num_children == len(examples) and all(user.target is operator.getitem for user in node.users):
                picked = {user.args[1] for user in node.users if user in needed}
                wanted = [keep and at in picked for at, keep in enumerate(wanted)]
            try:
                results = self._fitted(site, self._imported(site, wanted), wanted)
            except Untranslatable:
                raise
            except FusileError as refusal:
                _LOG.warning("%s runs in PyTorch, as a host step: %s.", operator_name(node), refusal)
                results = self._fitted(site, call_pytorch(site, wanted), wanted)
            self.values[node] = tree_unflatten(results, nesting)
            if isinstance(self.values[node], tuple):
                self.values[node] = list(self.values[node])

    def _imported(self, site: Site, wanted: Sequence[bool]) -> Sequence[Value | None]:
        node = site.node
        if getattr(getattr(node.target, "_schema", None), "is_mutable", False):
            raise Untranslatable(f"{node.target} changes its operand")
        if node.target not in IMPORTERS:
            raise FusileError("Fusile lacks it")
        examples = tree_leaves([traced(each) for each in (node, *node.all_input_nodes)])
        if any(isinstance(each, torch.Tensor) and each.is_complex() for each in examples):
            raise FusileError("Fusile does not compute with complex numbers")
        if isinstance(example := traced(node), torch.Tensor) and any(type(n) is int and not n for n in example.shape):
            return [constant(0, site.dtype).broadcast(*site.dims)]
        results = IMPORTERS[node.target](site, *map_arg((node.args, node.kwargs), site.argument))
        found = [results] if isinstance(results, Value) else list(results)
        found += [None] * (len(wanted) - len(found))
        if any(keep and value is None for keep, value in zip(wanted, found, strict=True)):
            raise FusileError("Fusile lacks one of its results")
        return found

    def _fitted(self, site: Site, results: Sequence[Value | None], wanted: Sequence[bool]) -> list[Any]:
        """With the types and sizes that were traced. Those that depend on data are learnt here."""
        fitted = tree_leaves(traced(site.node))
        for at, (value, example) in enumerate(zip(results, list(fitted), strict=True)):
            if value is None or not wanted[at]:
                continue
            if isinstance(example, SYMBOLIC):
                self.symbols.learn_scalar(example, site.emit(value.reshape()))
                continue
            for size, actual in zip(example.shape, value.dims, strict=False):
                self.symbols.learn_size(size, actual)
            value = value.astype(element_type(example)).reshape(*site.translated(example.shape))
            fitted[at] = value if value.sizes is not None else site.emit(value)
        return list(fitted)

    def result(self, node: Node) -> Value:
        site = self._site(node)
        value = site.argument(node)
        if not isinstance(value, Value):
            return constant(value) if isinstance(value, bool | float) else from_sizes(value)
        return site.emit(value.transpose(*memory_order(traced(node))) if self.guarded and value.rank else value)
