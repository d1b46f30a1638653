"""Where a graph passes from PyTorch to an engine, and back.

An engine returns new, dense tensors. So the views that make an output alias another tensor, or leave gaps in its
memory, stay in PyTorch's graph. PyTorch itself has already taken care of inputs that are changed in place.
"""

import operator
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node

from fusile.api import build_engine
from fusile.compat._dynamo.weights import Engines
from fusile.frontends.torch.importer import import_graph, with_weights
from fusile.frontends.torch.site import base_of, traced, viewed
from fusile.frontends.torch.tensors import Untranslatable, is_dense, memory_order, to_array, to_tensor
from fusile.ir.program import Program
from fusile.ops.views import inverse_order
from fusile.runtime.engine import Engine
from fusile.storage.disk_cache import cached_program
from fusile.targets import Options, find_target


def hand_over(module: GraphModule, options: Options, weights: Collection[str] = ()) -> None:
    """Puts one call of an engine in place of all that the graph computes. `weights` names some of its inputs."""
    graph = module.graph
    placeholders = graph.find_nodes(op="placeholder")
    results, views = _divide(graph.output_node().all_input_nodes)
    if not results:
        return
    program = import_graph(graph, results, guarded=True)
    inputs = [node for node in placeholders if node.name in program.main.parameters]
    device = _device_of(module)
    compile_with = partial(_engine, program, device, replace(options, offload_copy=device.type == "cpu"))
    engines = Engines(compile_with, [node.name for node in inputs], weights)
    finishers = [_finisher(traced(node)) for node in results]

    def run_engine(*arguments: Any) -> list[Any]:
        engine, feeds = engines.find(arguments)
        computed = engine.run({name: _fed(arguments[at]) for name, at in feeds})
        return [finish(result) for finish, result in zip(finishers, computed, strict=True)]

    replaced = [node for node in graph.nodes if node.op not in ("placeholder", "output") and node not in views]
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        call = graph.call_function(run_engine, tuple(inputs))
        for at, node in enumerate(results):
            node.replace_all_uses_with(graph.call_function(operator.getitem, (call, at)))
    for node in reversed(replaced):
        graph.erase_node(node)
    module.recompile()


def _divide(outputs: Sequence[Node]) -> tuple[list[Node], set[Node]]:
    """The nodes that the engine computes, and the views of them that are left to PyTorch."""
    sharing = Counter(map(base_of, outputs))
    results: dict[Node, None] = {}
    views: set[Node] = set()

    def provide(node: Node) -> None:
        if viewed(node):
            views.add(node)
            for operand in node.all_input_nodes:
                provide(operand)
        elif node.op != "placeholder":
            results[node] = None

    for node in outputs:
        base = base_of(node)
        if node is not base and sharing[base] == 1 and base.op != "placeholder" and is_dense(traced(node)):
            results[node] = None
        else:
            provide(node)
    return list(results), views


def _device_of(module: GraphModule) -> torch.device:
    """The engine's. A graph for a GPU may have some tensors on the CPU."""
    examples = map(traced, module.graph.nodes)
    devices = {x.device for x in examples if isinstance(x, torch.Tensor) and x.device.type != "cpu"}
    if len(devices) > 1 or any(device.type != "cuda" for device in devices):
        raise Untranslatable(f"Fusile runs on the CPU or on one CUDA device, not on {sorted(map(str, devices))}")
    return devices.pop() if devices else torch.device("cpu")


def _engine(program: Program, device: torch.device, options: Options, weights: dict[str, torch.Tensor]) -> Engine:
    program = with_weights(program, {name: to_array(tensor) for name, tensor in weights.items()})
    with torch.cuda.device(device.index if device.type == "cuda" else -1):  # a negative index selects nothing
        return build_engine(cached_program(program), find_target("cpu" if device.type == "cpu" else "gpu", options))


def _fed(argument: Any) -> Any:
    if argument is None:  # stands for the empty tensor that keeps side effects in order
        return np.empty(0, np.float32)
    if not isinstance(argument, torch.Tensor):
        return np.asarray(argument)
    return to_array(argument) if argument.is_cpu else argument


def _finisher(example: Any) -> Callable[[Any], Any]:
    """Makes the engine's result, whose axes are in memory order, what PyTorch would have returned."""
    if not isinstance(example, torch.Tensor):
        return operator.methodcaller("item")
    order, device, dense = inverse_order(memory_order(example)), example.device, is_dense(example)
    fixed = all(isinstance(number, int) for number in (*example.shape, *example.stride()))
    layout = (tuple(example.shape), example.stride()) if fixed else None

    def finish(result: Any) -> torch.Tensor:
        tensor = to_tensor(result) if isinstance(result, np.ndarray) else result
        if layout and dense:  # even an axis of size 1 has the stride that PyTorch gives it
            return tensor.to(device).as_strided_(*layout)
        tensor = tensor.to(device).permute(order)
        return _laid_out(tensor, *layout) if layout else tensor.detach()

    return finish


def _laid_out(tensor: torch.Tensor, sizes: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    """PyTorch refuses to write along an axis of stride 0."""
    result, distinct = tensor.new_empty_strided(sizes, strides), tuple(slice(None if s else 1) for s in strides)
    result[distinct] = tensor[distinct]
    return result
