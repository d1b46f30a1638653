"""A whole model, loops included, is one native call."""

import random
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import fusile
from fusile import Dim, FusileError
from fusile.cli import main
from fusile.ir.dims import maximum, minimum, value_of
from fusile.ir.dtypes import INT64
from fusile.runtime.schedule import Launch, Transport, walk
from fusile.targets.cpu.codegen.function import Function
from fusile.targets.cpu.codegen.isa import host_isa
from fusile.targets.cpu.codegen.jit import Library, objects_of
from fusile.targets.cpu.runtime import frame as words
from fusile.targets.cpu.runtime import sequencing
from fusile.targets.cpu.runtime.arithmetic import Arithmetic
from fusile.tools.bisect import first_wrong_step
from fusile.tools.perf import trace_kernels
from tests.oracle import assert_same, parse_model, run_onnxruntime

# It passes the table on, branches, stacks rows, and has work that is the same in each step.
WALK = parse_model("""g (float[n, 4] table, float[4] gain, int64 steps) => (same, total, rows) {
    zeros = Constant <value = float[4] {0, 0, 0, 0}> ()
    same, total, rows = Loop(steps, "", table, zeros) <body = b (int64 i, bool go, float[n, 4] t, float[4] sum)
    => (bool on, float[n, 4] t2, float[4] next, float[4] row) {
        on = Identity(go)
        t2 = Identity(t)
        picked = Gather(t, i)
        scale = Exp(gain)
        row = Mul(picked, scale)
        top = ReduceMax <keepdims = 0> (row)
        zero = Constant <value_float = 0.0> ()
        positive = Greater(top, zero)
        next = If(positive) <
            then_branch = yes () => (a) { a = Add(sum, row) }, else_branch = no () => (s) { s = Neg(sum) }>
    }>
}""")


def walk_feeds(rng, steps, rows=1000):
    table, gain = (rng.standard_normal(dims, np.float32) for dims in ((rows, 4), 4))
    return {"table": table, "gain": gain, "steps": np.array(steps)}


def python_calls(task):
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        task()
    finally:
        sys.setprofile(None)
    return sum(event in ("call", "c_call") for event in events)


@pytest.fixture
def no_pauses(monkeypatch):
    """On a busy machine even a short loop can outlast the time after which it looks for Ctrl-C."""
    monkeypatch.setattr(sequencing, "_PAUSE_EVERY", 10**9)


@pytest.mark.usefixtures("no_pauses")
def test_a_loop_of_a_thousand_steps_takes_as_many_python_calls_as_one_of_ten(rng):
    engine, short, long = fusile.compile(WALK), walk_feeds(rng, 10), walk_feeds(rng, 1000)
    assert_same(engine.run(long), run_onnxruntime(WALK, long), 1e-4)
    assert python_calls(lambda: engine.run(long)) == python_calls(lambda: engine.run(short)) > 0


@pytest.mark.usefixtures("no_pauses")
@pytest.mark.parametrize(("kind", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_so_does_a_recurrent_layer(kind, gates, rng):
    weights = {name: rng.standard_normal((1, gates * 8, 8), np.float32) for name in "wr"}
    text = f"g (float[t, 2, 8] x) => (y) {{ y = {kind} <hidden_size = 8> (x, w, r) }}"
    engine = fusile.compile(parse_model(text, weights=weights))
    short, long = ({"x": np.ones((steps, 2, 8), np.float32)} for steps in (10, 1000))
    counts = [python_calls(lambda feeds=feeds: engine.run(feeds)) for feeds in (short, long) for _ in range(3)]
    assert counts[2] == counts[5]


def test_a_step_neither_copies_what_it_passes_on_nor_repeats_what_does_not_change():
    schedule = fusile.compile(WALK)._variants.recent[0].executable.schedule
    inside = [step for step, around in walk(schedule.steps) if around]
    sizes = [step.size if isinstance(step, Transport) else 0 for step in inside]
    launches = [step.instruction for step in inside if isinstance(step, Launch)]
    assert all(isinstance(size, int) for size in sizes) and not any(at.shape.symbols for at in launches)
    assert launches and not any("exp" in str(at.op) for at in launches)


def test_a_bad_index_in_a_loop_raises_and_leaves_the_engine_whole(target, rng):
    engine, feeds = fusile.compile(WALK, target), walk_feeds(rng, 5, rows=5)
    with pytest.raises(FusileError, match=r"Gather node .*index 5 is outside"):
        engine.run(feeds | {"steps": 6})
    assert_same(engine.run(feeds), run_onnxruntime(WALK, feeds), 1e-4)


def test_the_tools_see_the_kernels_inside_a_loop(rng):
    feeds = walk_feeds(rng, 7, rows=7)
    kernels = trace_kernels(fusile.compile(WALK), feeds, None, runs=1).kernels.values()
    launches = {each.kernel.operators[0]: each.launches for each in kernels}
    assert (launches["gather"], launches["exp"]) == (7, 1)
    assert first_wrong_step(fusile.api.open_source(WALK), "cpu", feeds) is None


def test_inspect_prints_the_schedule(tmp_path):
    (path := tmp_path / "walk.onnx").write_bytes(WALK.SerializeToString())
    lines = CliRunner().invoke(main, ["inspect", str(path), "--schedule", "--shape", "n=9"]).output.splitlines()
    assert lines[0].startswith("input 'table': f32[9, 4] in r") and lines[-1].startswith("return ")
    for start in ("allocate r", "size #count", "while ", "    launch r", "    if ", "    else:", "    swap r"):
        assert any(line.startswith(start) for line in lines), start


def random_formula(rng, symbols, depth):
    if not depth:
        return rng.choice([*symbols, rng.randint(-9, 9), 16])
    a, b = (random_formula(rng, symbols, rng.randrange(depth)) for _ in range(2))
    return rng.choice([a + b, a - b, a * b, minimum(a, b), maximum(a, b), a // b if b != 0 else a])


def test_machine_code_computes_sizes_as_python_does():
    rng, names = random.Random(0), "abc"
    formulas = [random_formula(rng, list(map(Dim, names)), 4) for _ in range(150)]
    k = Function(host_isa())
    frame, results, table = k.pointer_parameter(INT64), k.pointer_parameter(INT64), []
    slots = {name: words.REGIONS + at for at, name in enumerate(names)}
    arithmetic = Arithmetic(frame, table, lambda key: slots.setdefault(key, words.REGIONS + len(slots)), slots.get)
    for place, formula in enumerate(formulas):
        results[place] = arithmetic(formula)
    library = Library(objects_of([code := k.code()], host_isa()))
    rows = np.array(table, INT64)
    for _ in range(40):
        sizes = {name: rng.choice([0, 1, rng.randrange(40)]) for name in names}
        given = [0] * words.REGIONS + [key if isinstance(key, int) else sizes.get(key, 0) for key in slots]
        arrays = np.array(given, INT64), np.zeros(len(formulas), INT64)
        arrays[0][words.TABLE] = rows.ctypes.data
        library.function(code.name, 2)(*(array.ctypes.data for array in arrays))
        assert list(arrays[1]) == [value_of(formula, sizes) for formula in formulas]
