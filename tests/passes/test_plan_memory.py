import itertools

import pytest

import fusile
from fusile.ir.builtins import Place
from fusile.ir.dims import value_of
from fusile.passes.aliases import Aliases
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
