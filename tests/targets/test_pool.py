import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import loky
import numpy as np
import pytest

import fusile
from fusile.targets import Options, cpu
from tests.programs import program, random_feeds


@pytest.fixture(autouse=True)
def many_cores(monkeypatch):
    monkeypatch.setattr(loky, "cpu_count", lambda: 9)


SOURCE = program("main(a: f32[m, 96], b: f32[96, 200]):\n return softmax(matmul(a, b))")


@pytest.mark.parametrize("threads", [2, 3, 9])
def test_results_do_not_depend_on_the_threads(threads):
    alone, shared = fusile.compile(SOURCE, threads=1), fusile.compile(SOURCE, threads=threads)
    for call in range(40):
        feeds = random_feeds(SOURCE, call, m=1 + 13 * call)
        np.testing.assert_array_equal(shared.run(feeds)[0], alone.run(feeds)[0])
        time.sleep(0.003 * (call % 4 == 0))  # lets the workers fall asleep


def test_calls_may_overlap():
    engine = fusile.compile(SOURCE, threads=2)
    calls = [random_feeds(SOURCE, call, m=50 + call) for call in range(60)]
    expected = [engine.run(feeds)[0] for feeds in calls]
    with ThreadPoolExecutor(4) as executor:
        for [actual], wanted in zip(executor.map(engine.run, calls), expected, strict=True):
            np.testing.assert_array_equal(actual, wanted)


def test_fifty_engines_start_no_more_threads_than_one():
    script = """
import loky, numpy, pickle, psutil, threading, fusile
loky.cpu_count = lambda: 4
engine = fusile.compile(fusile.Program.from_text("main(a: f32[m, 96], b: f32[96, 200]):\\n return matmul(a, b)"))
feeds, counts = {"a": numpy.ones((900, 96), "f"), "b": numpy.ones((96, 200), "f")}, [psutil.Process().num_threads()]
for each in [engine, *map(pickle.loads, [pickle.dumps(engine)] * 50)]:
    assert each.run(feeds)[0].min() == 96
    counts.append(psutil.Process().num_threads())
print(counts[1] - counts[0], counts[-1] - counts[0], threading.active_count())"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["3", "3", "1"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_an_engine_works_after_a_fork():
    engine, feeds = fusile.compile(SOURCE, threads=2), random_feeds(SOURCE, m=400)
    [expected] = engine.run(feeds)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(engine.run(feeds)[0], expected)
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("asked", [None, 8])
def test_threads_are_at_most_the_cores_that_the_process_may_use(asked, monkeypatch):
    monkeypatch.undo()
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert cpu.Target(Options(threads=asked)).threads == 1
    finally:
        os.sched_setaffinity(0, allowed)
