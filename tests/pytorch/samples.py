"""Running the samples of PyTorch's OpInfo database through the back end, without Dynamo, which would take longer."""

import copy
import random
import warnings
from dataclasses import dataclass, field
from unittest import mock

import torch
from functorch.compile import aot_function, make_boxed_func
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from fusile.compat._dynamo import boundary
from fusile.frontends.torch import importer
from fusile.frontends.torch.decompositions import decompositions, kept_whole
from fusile.frontends.torch.site import operator_name
from fusile.frontends.torch.tensors import Untranslatable
from fusile.targets import Options, find_target
from tests.pytorch.eager import assert_close

# Left out are those that need CUDA, or take sparse tensors.
OPERATORS = {info.full_name: info for info in op_db if not info.name.startswith(("jiterator", "sparse."))}
DECOMPOSITIONS = decompositions()
SAMPLES = 3
SEED = 42  # the entries of random operators set this one themselves


@dataclass
class Outcome:
    traced: bool = False  # Dynamo leaves what PyTorch cannot trace to eager mode
    operators: set = field(default_factory=set)  # of ATen, in the graph
    left_to_pytorch: set = field(default_factory=set)
    actual: list = field(default_factory=list)
    expected: list = field(default_factory=list)


def samples(name, dtypes=(torch.float32, torch.int64), count=SAMPLES):
    """A seeded choice, of the first type that the operator takes."""
    info = OPERATORS[name]
    if not (usable := [dtype for dtype in dtypes if dtype in info.supported_dtypes("cpu")]):
        return []
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        found = list(info.sample_inputs("cpu", usable[0]))
    random.Random(0).shuffle(found)
    return found[:count]


def run(name, sample, target="ref", dynamic=False, widened=False):
    """With `widened`, eager mode computes in float32 what is given and returned in bfloat16."""
    leaves, nesting = tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors, outcome = [leaf for leaf in leaves if torch.is_tensor(leaf)], Outcome()

    def function(*given):
        rest = iter(given)
        first, args, kwargs = tree_unflatten([next(rest) if torch.is_tensor(x) else x for x in leaves], nesting)
        return tree_leaves(OPERATORS[name].op(first, *args, **kwargs))

    def compile_graph(graph, examples):
        outcome.traced, outcome.operators = True, {node.target for node in graph.graph.nodes}
        try:
            boundary.hand_over(graph, Options(threads=1))
        except Untranslatable:
            outcome.left_to_pytorch.add("all")
        return make_boxed_func(graph.forward)

    def note(site, wanted, call_pytorch=importer.call_pytorch):
        outcome.left_to_pytorch.add(operator_name(site.node))
        return call_pytorch(site, wanted)

    with (
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
        mock.patch.object(boundary, "find_target", lambda _, options: find_target(target, options)),
        mock.patch.object(importer, "call_pytorch", note),
    ):
        torch.manual_seed(SEED)
        if widened:
            wide = function(*(x.float() if x.dtype == torch.bfloat16 else x.clone() for x in tensors))
            outcome.expected = [x.bfloat16() for x in wide]
        else:
            outcome.expected = function(*copy.deepcopy(tensors))
        try:
            with kept_whole():
                compiled = aot_function(function, compile_graph, decompositions=DECOMPOSITIONS, dynamic=dynamic)
                torch.manual_seed(SEED)
                outcome.actual = compiled(*copy.deepcopy(tensors))
        except Exception:
            if outcome.traced:
                raise
    return outcome


def checked(name, sample, target="ref", dynamic=False, widened=False):
    """`run`, which fails unless the results are eager's. Sizes that depend on data can only be traced as symbols."""
    outcome = run(name, sample, target, dynamic, widened)
    outcome = outcome if outcome.traced or dynamic else run(name, sample, target, True, widened)
    if outcome.traced and OPERATORS[name].has_nondeterministic_output | ("empty" in name):
        assert [(x.shape, x.dtype) for x in outcome.actual] == [(x.shape, x.dtype) for x in outcome.expected]
    elif outcome.traced:
        half = any(x.dtype in (torch.float16, torch.bfloat16) for x in outcome.expected if torch.is_tensor(x))
        assert_close(outcome.actual, outcome.expected, **({"rtol": 3e-2, "atol": 3e-2} if half else {}))
    return outcome
