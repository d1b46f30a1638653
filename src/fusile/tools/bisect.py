"""Finding where a wrong result begins: at a node of the model, in a pass, or in a kernel."""

from collections import defaultdict, deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fusile.api import build_engine, compile, open_source
from fusile.ir.evaluate import evaluate, fresh_copy
from fusile.ir.inputs import checked_inputs
from fusile.ir.module import Instruction, Module
from fusile.runtime.executable import Event
from fusile.runtime.narrowing import ShapeOptions
from fusile.runtime.sources import OnnxSource, Source
from fusile.targets import Options, find_target
from fusile.tools.verify import compare, run_onnxruntime


def first_wrong_node(path: Path, feeds: Mapping[str, Any], tolerance: float | None = None) -> str | None:
    """The first node whose result on `ref` parts from ONNX Runtime's."""
    source = open_source(path)
    assert isinstance(source, OnnxSource)
    makers = {name: node for node in source.model.graph.schedule for name in node.outputs if name}
    names = list(makers)
    ours, theirs = compile(path, "ref", outputs=names).run(feeds), run_onnxruntime(path, feeds, names)
    parted = (name for name, a, b in zip(names, ours, theirs, strict=True) if not compare(name, a, b, tolerance).agrees)
    return next((str(makers[name].origin) for name in parted), None)


def first_wrong_step(
    source: Source,
    target: str,
    feeds: Mapping[str, Any],
    shapes: ShapeOptions | None = None,
    tolerance: float | None = None,
) -> str | None:
    """The first pass after which the program means something else; or else the first kernel that gets it wrong."""
    oracle = build_engine(source, find_target("ref", Options()), shapes)
    expected, arguments = oracle.run(feeds), checked_inputs(oracle.inputs, feeds)
    stages: dict[str, Module] = {}  # of the variant that was compiled last, which is the one that runs
    options = Options(validate=True, observe=lambda name, module: stages.update({name: module.copy()}))
    engine = build_engine(source, find_target(target, options), shapes)
    computed: dict[Instruction, deque[Any]] = defaultdict(deque)  # in a loop, a kernel has many results

    def record(event: Event) -> None:
        computed[event.instruction].append(fresh_copy(event.result()))

    module = engine._trace(feeds, record).module
    for name, stage in stages.items():
        results = zip(evaluate(stage, arguments), expected, strict=True)
        if not all(compare(name, *pair, tolerance).agrees for pair in results):
            return f"the pass {name!r}"
    parted: list[Instruction] = []

    def check(at: Instruction, value: Any, _: Mapping[str, int]) -> None:
        if computed[at] and not compare("", computed[at].popleft(), fresh_copy(value), tolerance).agrees:
            parted.append(at)

    evaluate(module, arguments, observe=check)
    return f"the kernel of {parted[0].describe()}" if parted else None
