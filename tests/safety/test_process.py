"""What a server does to an engine: threads, forks, signals, and a long life."""

import gc
import multiprocessing
import os
import signal
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

import fusile
from fusile.targets.cpu.codegen import jit
from tests.oracle import parse_model
from tests.programs import program

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

PATIENCE = 60  # seconds, after which something hangs
ADD = "g (float[a, 64] x, float[b, 64] y) => (z) { z = Add(x, y) }"  # one row of y takes a variant
COUNTING = """g (float[n] x, int64 steps) => (y) {
    y = Loop(steps, "", x) <body = b (i, go, v) => (go, w) { one = Constant <value_float = 1.0> ()  w = Add(v, one) }>
}"""


def rows(count, value=1):
    return np.full((count, 64), value, np.float32)


def together(task, threads=6):
    barrier = threading.Barrier(threads)

    def start(number):
        barrier.wait(PATIENCE)
        return task(number)

    with ThreadPoolExecutor(threads) as executor:
        return list(executor.map(start, range(threads)))


def test_threads_that_need_the_same_variant_share_one_compile(target):
    engine = fusile.compile(parse_model(ADD), target)
    results = together(lambda number: engine.run({"x": rows(900 + number, number), "y": rows(1)})[0])
    for number, result in enumerate(results):
        np.testing.assert_array_equal(result, rows(900 + number, number + 1))
    assert engine.variants == 2


def test_threads_keep_their_loops_and_errors_apart():
    nodes = COUNTING.replace("(y) {", "(picked) { picked = Gather(y, steps)", 1)
    engine = fusile.compile(parse_model(nodes))

    def call(number):
        for length in range(1, 100):
            feeds = {"x": np.full(length, number, np.float32), "steps": 5 + number}
            if length > 5 + number:
                assert engine.run(feeds)[0] == 5 + 2 * number
            else:
                with pytest.raises(fusile.FusileError, match=f"index {5 + number} is outside"):
                    engine.run(feeds)

    together(call)


def test_threads_compile_at_once():
    def compile_and_run(number):
        source = program(f"main(x: f32[n, 64]):\n return reduce_sum(mul(x, literal(f32[()]({number}))), axes=[1])")
        return fusile.compile(source).run({"x": rows(500)})[0].max()

    assert together(compile_and_run) == [64 * number for number in range(6)]


def succeeds_in_a_fork(task):
    child = multiprocessing.get_context("fork").Process(target=task)
    child.start()
    child.join(PATIENCE)
    child.kill()
    return child.exitcode == 0


@contextmanager
def paused_in(monkeypatch, owner, name, task):
    """Another thread runs `task`, and stands in the named function until a fork is over or waits for it."""
    arrived, released, parent, original = threading.Event(), threading.Event(), os.getpid(), getattr(owner, name)

    def pause(*arguments):
        if os.getpid() == parent:
            arrived.set()
            released.wait(0.5)
        return original(*arguments)

    monkeypatch.setattr(owner, name, pause)
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(task)
        assert arrived.wait(PATIENCE)
        yield
        released.set()
        future.result()


def test_a_fork_while_another_thread_compiles(monkeypatch):
    engine = fusile.compile(parse_model(ADD.replace("Add(x, y)", "Mod <fmod = 1> (x, y)")))
    jit.object_code.cache_clear()

    def call():
        np.testing.assert_array_equal(engine.run({"x": rows(900, 7), "y": rows(1, 4)})[0], rows(900, 3))

    with paused_in(monkeypatch, jit, "_optimized", call):
        assert succeeds_in_a_fork(call)


def test_forks_while_other_threads_run():
    engine, stop = fusile.compile(parse_model(ADD)), threading.Event()

    def call(count=3000):
        np.testing.assert_array_equal(engine.run({"x": rows(count), "y": rows(count)})[0], rows(count, 2))

    def serve(count):
        while not stop.is_set():
            call(count := count % 1000 + 1)

    call()  # a fork during an import is unsafe in any Python program
    with ThreadPoolExecutor(2) as executor:
        servers = [executor.submit(serve, count) for count in (300, 800)]
        outcomes = [succeeds_in_a_fork(call) for _ in range(4)]
        stop.set()
    assert all(outcomes) and not any(server.exception() for server in servers)


def test_ctrl_c_stops_an_endless_loop_and_leaves_the_engine_whole(target):
    engine, x = fusile.compile(parse_model(COUNTING), target), np.zeros(50_000, np.float32)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        for delay in (0.01, 0.023, 0.037):
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(delay, signal.raise_signal, [signal.SIGINT]).start()
                engine.run({"x": x, "steps": 2**63 - 1})
            np.testing.assert_array_equal(engine.run({"x": x, "steps": 3})[0], x + 3)
    finally:
        signal.signal(signal.SIGINT, previous)


def test_dropping_an_engine_frees_its_memory_without_the_collector(rng, target):
    model = parse_model(
        "g (float[n, 1000] x) => (y) { h = MatMul(x, w)  t = Tanh(h)  y = MatMul(t, w) }",
        weights={"w": rng.standard_normal((1000, 1000), np.float32)},
    )
    fusile.compile(model, target)  # imports, and fills the caches of code
    gc.disable()
    tracemalloc.start()
    try:
        engine = fusile.compile(model, target)
        engine.run({"x": np.ones((30, 1000), np.float32)})
        held, alive = tracemalloc.get_traced_memory()[0], weakref.ref(engine)
        del engine
        assert not alive() and tracemalloc.get_traced_memory()[0] < 500_000 < 4_000_000 < held
    finally:
        tracemalloc.stop()
        gc.enable()


def test_dropping_an_engine_frees_its_arena():
    """That is native memory, which `tracemalloc` does not see."""
    engine = fusile.compile(
        program("main(x: f32[n, 1], y: f32[m]):\n return reduce_max(cumulative_sum(mul(x, y), axis=0), axes=[0])")
    )
    engine.run({"x": np.ones((4000, 1), np.float32), "y": np.ones(4000, np.float32)})
    before = psutil.Process().memory_info().rss
    del engine
    assert before - psutil.Process().memory_info().rss > 60_000_000


def growth(task, warm_up, count):
    """In bytes of resident memory, which counts LLVM's too."""

    def resident_after(steps):
        for step in steps:
            task(step)
        gc.collect()
        return psutil.Process().memory_info().rss

    before = resident_after(range(warm_up))
    return resident_after(range(warm_up, warm_up + count)) - before


def test_ten_thousand_runs_at_varying_sizes_do_not_grow_the_process():
    engine = fusile.compile(program("main(x: f32[n, 1], y: f32[m]):\n return softmax(mul(x, y))"))
    ones = np.ones(128, np.float32)

    def call(step):
        engine.run({"x": ones[: 128 - step % 127, None], "y": ones[: 128 - step % 101]})

    assert growth(call, 300, 10_000) < 2_000_000


def test_two_hundred_compiles_do_not_grow_the_process():
    """Each has other weights, of 256 KB. LLVM keeps about 10 KB for each library that it has linked."""

    def compile_and_run(step):
        model = parse_model("g (float[n, 64] x) => (y) { y = Add(x, w) }", weights={"w": rows(1000, step)})
        assert fusile.compile(model).run({"x": rows(1000)})[0][0, 0] == step + 1

    assert growth(compile_and_run, 20, 200) < 8_000_000
