"""Holding Fusile against ONNX Runtime on one case, and shrinking a case that fails."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

import fusile
from tests.machines import pretending, run_fenced
from tests.random_models.drift import F32, F64, SLACK

PLAIN_OPTIONS = {
    "donate": False,
    "reload": False,
    "fix": False,
    "threads": 1,
    "processor": "host",
    "small_caches": False,
}


@dataclass
class Failure:
    kind: type
    text: str


def compare(case, expected):
    options = case.options
    donate = [x.name for x in case.inputs] if options["donate"] else []
    runs = case.runs[:1] if options["fix"] else case.runs
    shapes = {name: list(x.shape) for name, x in case.feeds(runs[0]).items()} if options["fix"] else None
    with pretending(options["processor"], options["small_caches"], options["threads"]):
        engine = fusile.compile(case.model, options["target"], threads=options["threads"], donate=donate, shapes=shapes)
        if options["reload"]:
            with tempfile.TemporaryDirectory() as folder:
                engine.save(f"{folder}/model.fusile")
                engine = fusile.load(f"{folder}/model.fusile")
        calls = [(run, *run_fenced(engine, case.feeds(run))) for run in [*runs, runs[0]]]
    for run, results, feeds in calls:  # after all of them, since no call may change an earlier one's results
        kept = all(feeds[name].tobytes() == x.tobytes() for name, x in case.feeds(run).items())
        assert kept or donate, f"run {run} overwrote an input"
        for y, got, want in zip(case.outputs, results, expected[run], strict=True):
            tolerance = y.drift(run) * (SLACK if y.dtype in (F32, F64) else 4)
            np.testing.assert_allclose(got, want, 0, tolerance, err_msg=f"{y.name} in run {run}", strict=True)


def in_child(function, *arguments):
    """A crash ends only the child, and is an exception here. The arguments are inherited, since few would pickle."""
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(1, context, _inherited.extend, [(function, *arguments)]) as pool:
        return pool.submit(_call_inherited).result()


_inherited = []


def _call_inherited():
    function, *arguments = _inherited
    return function(*arguments)


def failure_of(case):
    expected = case.expected()
    try:
        return in_child(compare, case, expected)
    except Exception as error:
        return Failure(type(error), str(error))


def simpler_cases(case):
    """Fewer outputs, runs and options; an earlier tensor as the output; and a step's results as inputs."""
    if len(case.outputs) > 1:
        yield from (replace(case, outputs=[y]) for y in case.outputs)
        yield from (replace(case, outputs=[x for x in case.outputs if x is not y]) for y in case.outputs)
    if len(case.runs) > 1:
        yield from (replace(case, runs=[run]) for run in case.runs)
    for key, plain in PLAIN_OPTIONS.items():
        if case.options[key] != plain:
            yield replace(case, options=case.options | {key: plain})
    written = {y for step in case.steps for y in step.writes}
    yield from (replace(case, outputs=[x]) for x in case.steps[-1].reads if x in written)
    yield from (
        replace(case, cuts=(*case.cuts, step)) for step in case.steps[-2::-1] if not {*step.writes} & {*case.outputs}
    )


def shrunk(case, failure):
    """The simplest case that is found to fail in the same way."""
    for simpler in simpler_cases(case):
        if (found := failure_of(simpler)) and found.kind is failure.kind:
            return shrunk(simpler, found)
    return case, failure
