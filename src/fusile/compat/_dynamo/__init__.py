"""The back end of `torch.compile`. PyTorch finds it through an entry point."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._guards import TracingContext
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from fusile.compat._dynamo.boundary import hand_over
from fusile.errors import FusileError
from fusile.frontends.torch.decompositions import decompositions, kept_whole
from fusile.frontends.torch.site import traced
from fusile.frontends.torch.tensors import Untranslatable
from fusile.targets import Options

_LOG = logging.getLogger("fusile")
_OPTIONS = ("precision", "tune")
_warned = False

# Dynamo leaves recurrent layers to eager mode unless this is set, and a back end cannot set it for itself alone.
torch._dynamo.config.allow_rnn = True


def backend(
    graph: GraphModule, examples: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Any:
    """Of Inductor's modes, those that search for the best kernels mean `tune`, and the others change nothing."""
    chosen = {"tune": (mode or "").startswith("max-autotune"), **(options or {})}
    if unknown := chosen.keys() - _OPTIONS:
        raise FusileError(f"There is no option {min(unknown)!r}; the back end takes {list(_OPTIONS)}.")
    compiler = partial(_compile, Options(torch.get_num_threads(), **chosen))
    if _needs_gradients(graph):
        _warn_of_gradients()
        return graph.forward
    trace = aot_autograd(fw_compiler=boxed_nop, inference_compiler=compiler, decompositions=decompositions())
    with kept_whole():
        return trace(graph, examples)


def _needs_gradients(graph: GraphModule) -> bool:
    computed = (node.meta.get("example_value") for node in graph.graph.nodes if node.op != "placeholder")
    return any(isinstance(x, torch.Tensor) and x.grad_fn is not None for x in tree_leaves(list(computed)))


def _warn_of_gradients() -> None:
    """Python's own way to warn once forgets whenever the filters change, as they do in each compile."""
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(
            "Fusile does inference only, so graphs that need gradients run in PyTorch. "
            "Call the module under torch.no_grad() or torch.inference_mode().",
            stacklevel=1,
        )


def _weights_of(graph: GraphModule) -> set[str]:
    """The parameters and buffers that keep their sizes, and that the graph does not change."""
    about, inputs = TracingContext.get().fw_metadata, graph.graph.find_nodes(op="placeholder")
    changed = {len(about.tokens) + at for at in about.mutated_inp_runtime_indices}
    steady = (inputs[at] for at in about.static_input_indices if at not in changed)
    return {node.name for node in steady if torch.is_tensor(traced(node)) and isinstance(traced(node).numel(), int)}


def _compile(options: Options, graph: GraphModule, examples: Sequence[Any]) -> Callable[[list[Any]], Any]:
    try:
        hand_over(graph, options, _weights_of(graph))
    except Untranslatable as reason:
        _LOG.warning("A whole graph runs in PyTorch: %s.", reason)

    def run(arguments: list[Any]) -> Any:
        return graph.forward(*arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
