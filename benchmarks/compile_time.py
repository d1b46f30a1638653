"""Compile time against the node count, for graphs of several forms.

python compile_time.py [--nodes 2000 20000] [FORM ...]

Each compile has a process and an empty cache of its own. The time is the process's CPU time, without the imports.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx

import fusile

WIDTH = 16


class Graph:
    def __init__(self):
        self.nodes, self.weights, self.rng = [], [], np.random.default_rng(0)

    def weight(self, *dims):
        data = self.rng.standard_normal(dims, np.float32) / WIDTH
        self.weights.append(onnx.numpy_helper.from_array(data, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def node(self, kind, *inputs, **attributes):
        self.nodes.append(onnx.helper.make_node(kind, inputs, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def product(self, x):
        return self.node("MatMul", x, self.weight(WIDTH, WIDTH))

    def model(self, results):
        x = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", WIDTH])
        outputs = [onnx.ValueInfoProto(name=name) for name in results]
        graph = onnx.helper.make_graph(self.nodes, "g", [x], outputs, self.weights)
        return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)])


def pointwise(g, count, x="x"):
    """One long chain."""
    for _ in range(count // 2):
        x = g.node("Tanh", g.node("Add", x, g.weight(WIDTH)))
    return [x]


def residual(g, count, x="x"):
    """Layers with a skip connection and a norm."""
    for _ in range(count // 4):
        total = g.node("Add", x, g.node("Relu", g.product(x)))
        x = g.node("LayerNormalization", total, g.weight(WIDTH))
    return [x]


def summed(g, count):
    """Products that are all live at once."""
    return [g.node("Sum", *(g.product("x") for _ in range(count)))]


def joined(g, count):
    return [g.node("Concat", *(g.product("x") for _ in range(count)), axis=1)]


def outputs(g, count):
    return [g.product("x") for _ in range(count)]


def tables(g, count):
    """Gathers from tables that all differ in length."""
    rows = g.node("Cast", "x", to=onnx.TensorProto.INT64)
    return [g.node("Gather", g.weight(2 + number, 4), rows) for number in range(count // 4)]


FORMS = {form.__name__: form for form in (pointwise, residual, summed, joined, outputs, tables)}


def model_of(form, count):
    graph = Graph()
    return graph.model(FORMS[form](graph, count))


def seconds_to_compile(form, count):
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FUSILE_CACHE_DIR"] = cache
        fusile.compile(model_of("outputs", 1))
        model = model_of(form, count)
        began = time.process_time()
        fusile.compile(model).run({"x": np.ones((2, WIDTH), np.float32)})
        return time.process_time() - began


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("forms", nargs="*", default=list(FORMS))
    parser.add_argument("--nodes", nargs=2, type=int, default=[2_000, 20_000])
    options = parser.parse_args()
    few, many = options.nodes
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as executor:
        for form in options.forms:
            short, long = executor.map(seconds_to_compile, [form] * 2, options.nodes)
            print(
                f"{form:10} {few:,} nodes {short:.1f} s, {many:,} nodes {long:.1f} s: {long / short:.1f}x", flush=True
            )
