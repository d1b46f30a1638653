"""A seed's model, the sizes at which it runs, and the way in which it is compiled."""

from dataclasses import dataclass

from onnx import helper, numpy_helper

from tests.machines import PROCESSORS
from tests.oracle import onnxruntime_session
from tests.random_models.arithmetic import binary, cast, reduce, unary
from tests.random_models.control import control
from tests.random_models.graph import Graph, grow, info, model_of, needed
from tests.random_models.layers import attention, conv, conv_transpose, matmul, norm, pool, recurrent, resize
from tests.random_models.movement import concat, index, pad, sizes, view
from tests.random_models.quantized import quantized

FAMILIES = {
    conv: 5, conv_transpose: 2, pool: 3, matmul: 5, attention: 2, norm: 4, unary: 2, binary: 4, cast: 2, reduce: 4,
    view: 9, concat: 3, pad: 2, index: 4, resize: 2, quantized: 4, recurrent: 1, control: 2, sizes: 4,
}  # fmt: skip


@dataclass
class Case:
    """The part of a graph that its outputs need. The results of steps in `cuts` become inputs."""

    g: Graph
    outputs: list
    runs: list
    options: dict
    cuts: tuple = ()

    def __post_init__(self):
        self.steps = needed(self.g.steps, self.outputs, self.cuts)
        written = {y for step in self.steps for y in step.writes}
        leaves = list(
            dict.fromkeys(
                x for x in [*(x for step in self.steps for x in step.reads), *self.outputs] if x not in written
            )
        )
        self.inputs = [x for x in leaves if not x.constant]
        symbols = {}

        def declared(x):
            return [
                d if isinstance(d, int) else None if self.g.unnamed else symbols.setdefault(d, f"n{len(symbols)}")
                for d in self.g.dims(x)
            ]

        weights = [numpy_helper.from_array(x.runs[0][0], x.name) for x in leaves if x.constant]
        inputs = [info(x, declared(x)) for x in self.inputs]
        self.model = model_of(
            helper.make_graph([s.node for s in self.steps], "g", inputs, list(map(info, self.outputs)), weights)
        )

    def feeds(self, run):
        return {x.name: x.runs[run][0] for x in self.inputs}

    def expected(self):
        whole = onnxruntime_session(self.model)
        return {run: whole.run(None, self.feeds(run)) for run in self.runs}


def make_case(seed, target):
    g = Graph(seed)
    families = [f for f, weight in FAMILIES.items() for _ in range(weight)]
    grow(g, g.between(2, 9), g.r.sample(families, min(len(families), g.pick(4, 8, 99))))
    read = {x for step in g.steps for x in step.reads}
    outputs = [y for step in g.steps for y in step.writes if g.chance(0.9 if y not in read else 0.06)]
    options = {
        "target": target,
        "donate": g.chance(0.15),
        "reload": g.chance(0.1),
        "fix": g.chance(0.05),
        "threads": g.pick(1, 2, 2, 3, 7, 32),
    }
    options |= {"processor": g.pick("host", "host", "host", *PROCESSORS), "small_caches": g.chance(0.3)}
    return Case(g, outputs or g.steps[-1].writes, g.r.sample(g.live, len(g.live)), options) if g.steps else None
