import itertools
from collections import defaultdict

import numpy as np
import pytest

import fusile
from fusile.ir.builtins import Place
from fusile.ir.dims import value_of
from fusile.passes.memory.aliases import Aliases
from fusile.targets import Options, cpu
from fusile.tools.memory import memory_use
from tests.networks import NETWORKS


def planned(name):
    main = fusile.parse_onnx(NETWORKS[name]().model).main
    fusile.passes.run_passes(main, cpu.Target(Options()).passes())
    return main


@pytest.mark.parametrize("name", NETWORKS)
def test_buffers_that_are_live_together_never_overlap_at_any_size(name, rng):
    main = planned(name)
    aliases, places = Aliases.of(main), [at for at in main if isinstance(at.op, Place)]
    together = [(a, b) for a, b in itertools.combinations(places, 2) if aliases.place[b] <= aliases.last_read(a)]
    assert together
    for _ in range(30):
        sizes = {symbol.name: int(rng.choice([1, 2, 5, 31, 64])) for symbol in main.symbols}
        spans = {at: (value_of(at.op.start, sizes), value_of(at.op.start + at.shape.bytes, sizes)) for at in places}
        assert all(spans[a][1] <= spans[b][0] or spans[b][1] <= spans[a][0] for a, b in together)
        assert max(end for _, end in spans.values()) <= memory_use(main, sizes).arena_bytes


@pytest.mark.parametrize("name", NETWORKS)
def test_the_arena_is_close_to_the_live_tensors(name):
    use = memory_use(planned(name), {"batch": 2, "sequence": 64, "height": 64, "width": 64})
    assert use.peak_live_bytes <= use.arena_bytes <= 1.1 * use.peak_live_bytes


@pytest.mark.parametrize("window", [20, 150])
def test_a_crowd_of_live_buffers_never_overlaps_and_still_shares_memory(window, rng):
    """Each of 400 values of mixed sizes is read again up to `window` steps later."""
    main = fusile.Program().main
    shapes = [[fusile.Dim("n"), 16], [fusile.Dim("m"), 48], [fusile.Dim("n"), 80], [7, 16]]
    sources = [main.add_parameter(f"x{at}", fusile.Shape("float32", dims)) for at, dims in enumerate(shapes)]
    total, due = main.add_literal(np.float32([[0]])), defaultdict(list)
    for step in range(400 + window):
        if step < 400:
            value = main.add_instruction(fusile.make_op("neg"), sources[rng.integers(len(sources))])
            due[step + rng.integers(window // 2, window)].append(value)
        for value in due[step]:
            part = main.add_instruction(fusile.make_op("reduce_sum", axes=[0, 1]), value)
            total = main.add_instruction(fusile.make_op("add"), total, part)
    fusile.passes.run_passes(main, [fusile.passes.lowering, fusile.passes.plan_memory])
    aliases, places = Aliases.of(main), [at for at in main if isinstance(at.op, Place)]
    first, last = np.array([(aliases.place[at], aliases.last_read(at)) for at in places]).T
    together = np.triu(first <= last[:, None], 1)
    for sizes in ({"n": 1, "m": 90}, {"n": 90, "m": 1}, {"n": 64, "m": 64}):
        low, length = np.array([[value_of(x, sizes) for x in (at.op.start, at.shape.bytes)] for at in places]).T
        assert not (together & (low < (low + length)[:, None]) & (low[:, None] < low + length)).any()
        assert (low + length).max() <= (use := memory_use(main, sizes)).arena_bytes
    assert use.arena_bytes <= 1.6 * use.peak_live_bytes
