"""Measuring errors against the float model, and finding the layers that must stay in float."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from functools import cache
from statistics import fmean
from typing import Any

import numpy as np

from fusile.ir.module import Module
from fusile.tools.quantize.copies import Replacements, side_by_side, switch_name, switchable
from fusile.tools.quantize.layers import Layer
from fusile.tools.quantize.runner import Runner
from fusile.tools.quantize.samples import Sample
from fusile.tools.verify import relative_error

LAYER_SAMPLES = 4  # what is measured for each layer costs too much to do on all


class Judge:
    """Holds modules against the float one, on fixed samples."""

    def __init__(self, module: Module, samples: Sequence[Sample], runner: Runner) -> None:
        self._samples, self._runner = samples, runner
        run = runner.compile(module, "running the float model")
        self._expected = [run(sample) for sample in runner.track(samples, "running the float model")]

    def errors(self, module: Module, activity: str) -> list[float]:
        """For each output."""
        run = self._runner.compile(module, activity)
        pairs = zip(self._runner.track(self._samples, activity), self._expected, strict=True)
        return _worst([_errors(run(sample), expected) for sample, expected in pairs])


def layer_errors(
    module: Module, replacements: Replacements, tapped: Module, samples: Sequence[Sample], runner: Runner
) -> tuple[dict[Layer, float], dict[Layer, float]]:
    """The layers' own errors and their accumulated ones. `tapped` is the quantized module, with their results last."""
    if not (count := len(replacements)):
        return {}, {}
    activity, own, accumulated = "measuring the layers", [], []
    run_both, run_tapped = (runner.compile(each, activity) for each in (side_by_side(module, replacements), tapped))
    for sample in runner.track(samples[:LAYER_SAMPLES], activity):
        results = run_both(sample)
        own.append(_errors(results[count:], results[:count]))
        del results[count:]
        accumulated.append(_errors(run_tapped(sample)[-count:], results))
    return dict(zip(replacements, _worst(own), strict=True)), dict(zip(replacements, _worst(accumulated), strict=True))


def sensitivities(
    module: Module, replacements: Replacements, samples: Sequence[Sample], runner: Runner
) -> dict[Layer, float]:
    """For each layer, the error of the worst output when that layer alone is quantized."""
    run = runner.compile(switchable(module, replacements), "ranking the layers")
    all_off = {switch_name(layer): np.array(False) for layer in replacements}
    feeds = [{**sample, **all_off} for sample in samples[:LAYER_SAMPLES]]
    expected = [run(each) for each in feeds]

    def alone(layer: Layer) -> float:
        actual = (run({**each, switch_name(layer): np.array(True)}) for each in feeds)
        return fmean(map(relative_error, actual, expected))

    return {layer: alone(layer) for layer in runner.track(list(replacements), "ranking the layers")}


def fewest_to_keep(
    ranked: Sequence[Layer], errors_keeping: Callable[[Collection[Layer]], list[float]], max_error: float
) -> tuple[Sequence[Layer], list[float]]:
    """The first few of `ranked` that must stay in float, and the outputs' errors then.

    Errors need not fall with each layer that is kept, so fewer might do. But the answer of a bisection is always one
    that was tried and passed, or else all layers, which is the float model.
    """
    errors = cache(lambda count: errors_keeping(ranked[:count]))
    count = bisect_left(range(len(ranked)), True, lo=1, key=lambda count: max(errors(count)) <= max_error)
    return ranked[:count], errors(count)


def _errors(actual: Sequence[Any], expected: Sequence[Any]) -> list[float]:
    return [relative_error(*pair) for pair in zip(actual, expected, strict=True)]


def _worst(by_sample: Sequence[Sequence[float]]) -> list[float]:
    return [max(errors) for errors in zip(*by_sample, strict=True)]
