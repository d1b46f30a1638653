"""Measuring errors against the float model."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from fusile.ir.dtypes import Array
from fusile.ir.module import Module
from fusile.tools.quantize.copies import Replacements, Watchers, side_by_side, switchable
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


class _Results:
    """What the layers have given in a run. One in a loop gives several results, and one in a branch perhaps none."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        self._seen: dict[Layer, list[Array]] = {layer: [] for layer in layers}
        self.watchers = {layer.result: partial(self._keep, layer) for layer in self._seen}

    def _keep(self, layer: Layer, result: Array) -> None:
        self._seen[layer].append(result.flatten())

    def taken(self) -> dict[Layer, Array]:
        found = {layer: np.concatenate(results) for layer, results in self._seen.items() if results}
        self._seen = {layer: [] for layer in self._seen}
        return found


def layer_errors(
    module: Module,
    replacements: Replacements,
    quantized: Callable[[Watchers], Module],
    samples: Sequence[Sample],
    runner: Runner,
) -> tuple[dict[Layer, float], dict[Layer, float]]:
    """The own errors of the layers that the samples reach, and their accumulated ones."""
    own, accumulated = dict[Layer, float](), dict[Layer, float]()
    if not replacements:
        return own, accumulated
    activity, exact, rough = "measuring the layers", _Results(replacements), _Results(replacements)
    run_both = runner.compile(side_by_side(module, replacements, exact.watchers, rough.watchers), activity)
    run_quantized = runner.compile(quantized(rough.watchers), activity)
    for sample in runner.track(samples[:LAYER_SAMPLES], activity):
        expected: dict[Layer, Array] = {}
        for run, worst in ((run_both, own), (run_quantized, accumulated)):
            run(sample)
            expected, actual = expected or exact.taken(), rough.taken()
            for layer, result in expected.items():
                worst[layer] = max(worst.get(layer, 0), relative_error(actual.pop(layer, None), result))
    return own, accumulated


def sensitivities(
    module: Module, replacements: Replacements, samples: Sequence[Sample], runner: Runner
) -> dict[Layer, float]:
    """For each layer, the error of the worst output when that layer alone is quantized."""
    chosen: list[Layer] = []
    run = runner.compile(switchable(module, replacements, chosen.__contains__), "ranking the layers")
    expected = [run(sample) for sample in samples[:LAYER_SAMPLES]]

    def alone(layer: Layer) -> float:
        chosen[:] = [layer]
        return fmean(map(relative_error, map(run, samples[:LAYER_SAMPLES]), expected))

    return {layer: alone(layer) for layer in runner.track(list(replacements), "ranking the layers")}


def _errors(actual: Sequence[Any], expected: Sequence[Any]) -> list[float]:
    return [relative_error(*pair) for pair in zip(actual, expected, strict=True)]


def _worst(by_sample: Sequence[Sequence[float]]) -> list[float]:
    return [max(errors) for errors in zip(*by_sample, strict=True)]
