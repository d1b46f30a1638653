"""Each mechanism alone against `ref`. A failure on a card may spoil a process, so race_gpu.py starts one each."""

import numpy as np
import pytest

import fusile
from fusile.api import build_engine, open_source
from fusile.targets import Options
from fusile.targets.gpu import Target
from fusile.targets.gpu.codegen.arch import MECHANISMS, SWITCH
from fusile.targets.gpu.kernels import products
from fusile.targets.gpu.planning.plans import product_plans
from fusile.targets.gpu.runtime.device import Device
from tests.networks import Network, decoder, resnet
from tests.oracle import assert_same, parse_model

MARKS = {"overlap": "gdc_wait", "prefetch": "prefetch.global", "tickets": "atomic_add(tickets"}


def chain(width):
    """Each product needs all of the one before it, and takes the memory of the one before that."""
    rng, layers = np.random.default_rng(0), range(6)
    weights = {f"w{at}": rng.standard_normal((width, width), np.float32) / width**0.5 for at in layers}
    body = " ".join(f"p{at} = MatMul(x{at}, w{at}) x{at + 1} = Tanh(p{at})" for at in layers)
    model = parse_model(f"g (float[n, {width}] x0) => (x{len(layers)}) {{ {body} }}", weights=weights)
    return Network(model, lambda batch, rows: {"x0": rng.standard_normal((rows, width), np.float32)})


def in_use(engine):
    workspace = engine._variants.recent[0].executable.workspace
    text = "".join(code.text for kernel in workspace.tuner._chosen.values() for code, _ in kernel.phases)
    captured = workspace.device.capture(work := lambda: workspace.blocks[None][:1].clone()) is not work
    return {name for name, mark in MARKS.items() if mark in text} | ({"graphs"} if captured else set())


@pytest.mark.parametrize("chosen", ["none", *MECHANISMS, "all"])
def test_mechanisms(chosen, monkeypatch):
    """No plan is timed, since the tuner would drop a wrong one. A race shows only at times, so a card repeats calls."""
    on = {"none": set(), "all": set(MECHANISMS)}.get(chosen, {chosen})
    monkeypatch.setenv(SWITCH, ",".join(set(MECHANISMS) - on))
    monkeypatch.setattr(
        products, "product_plans", lambda *job: sorted(product_plans(*job), key=lambda x: x.splits == 1)
    )
    arch = Device().arch
    on -= {"overlap", "prefetch"} if not arch.is_nvidia_from(90) else set()
    on -= {"graphs"} if arch.interpreted else set()
    if chosen != "none" and (not on or (chosen == "all" and len(on) == 1)):
        pytest.skip("this device has no more to check")
    networks = [chain(128)] if arch.interpreted else [chain(1024), resnet(), decoder()]
    rounds, used = 1 if arch.interpreted else 50, set()
    for model, feeds in networks:
        calls = [feeds(2, size) for size in (13, 9, 16)]
        expected = list(map(fusile.compile(model, "ref").run, calls))
        for precision, tolerance in [(None, 1e-4), ("fp16", 2e-2)]:
            engine = build_engine(open_source(model), Target(Options(precision=precision), candidates=1), None)
            for _ in range(rounds):
                assert_same(list(map(engine.run, calls)), expected, tolerance)
            used |= in_use(engine)
    assert used == on
