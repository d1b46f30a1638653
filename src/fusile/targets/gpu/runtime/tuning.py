"""Choosing each kernel's plan: the likeliest few are compiled, checked and timed, and the winner is remembered."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import loky

from fusile.errors import FusileError
from fusile.progress import report, reported
from fusile.storage.winners import Contest
from fusile.targets.gpu.codegen import jit
from fusile.targets.gpu.kernels.writing import Choices, Problem, WrittenKernel
from fusile.targets.gpu.planning.plans import Plan
from fusile.targets.gpu.runtime.device import Device
from fusile.targets.gpu.runtime.trial import Trial, agree

USUAL_CANDIDATES, THOROUGH_CANDIDATES = 5, 24


@dataclass
class Tuner:
    device: Device
    candidates: int
    winners: dict[str, int] = field(default_factory=dict)
    """The place of the plan that won, by the name of its contest. A saved engine keeps them."""
    _chosen: dict[tuple[Problem, Choices], WrittenKernel] = field(default_factory=dict)

    def kernels(self, problems: Iterable[Problem], sizes: Mapping[str, int]) -> dict[Problem, WrittenKernel]:
        choices = {problem: problem.choices(sizes, self.candidates) for problem in problems}
        if new := [case for case in choices.items() if case not in self._chosen]:
            with reported("Fusile is compiling kernels for this call"):
                self._choose(new, sizes)
        return {case[0]: self._chosen[case] for case in choices.items()}

    def _choose(self, cases: Sequence[tuple[Problem, Choices]], sizes: Mapping[str, int]) -> None:
        arch, contests, entrants = self.device.arch, [], []
        for problem, (plans, index_type, rounded_sizes) in cases:
            subject = self.device.name, jit.VERSION, problem.write(plans[0], index_type).phases, rounded_sizes
            contests.append(contest := Contest[Plan](subject, plans))
            winner = plans[self.winners[contest.name]] if contest.name in self.winners else contest.winner()
            if winner:
                self.winners[contest.name] = plans.index(winner)
            entrants.append([problem.write(plan, index_type) for plan in ([winner] if winner else plans)])
        codes = list(dict.fromkeys(code for kernels in entrants for kernel in kernels for code, _ in kernel.phases))
        fits = {}
        with ThreadPoolExecutor(loky.cpu_count()) as pool:  # Triton releases the GIL while it compiles
            for code, fit in zip(codes, pool.map(lambda code: jit.fits(code, arch), codes), strict=True):
                fits[code] = fit
                report(f"generating code: {len(fits)} of {len(codes)} kernels")
        for case, contest, kernels in zip(cases, contests, entrants, strict=True):
            fitting = [all(fits[code] for code, _ in kernel.phases) for kernel in kernels]
            if not any(fitting):
                name = case[0].writer.op.name
                raise FusileError(f"No kernel for {name} fits the shared memory of {self.device.name}.")
            if len(kernels) > 1:
                entered = {place: kernel for place, kernel in enumerate(kernels) if fitting[place]}
                seconds = self._times(case[0], contest.plans, entered, sizes)
                self.winners[contest.name] = contest.plans.index(contest.decide(seconds))
                kernels = [kernels[self.winners[contest.name]]]
            self._chosen[case] = kernels[0]

    def _times(
        self, problem: Problem, plans: Sequence[Plan], kernels: Mapping[int, WrittenKernel], sizes: Mapping[str, int]
    ) -> list[float]:
        """The last kernel is the plainest. One whose results differ from that one's cannot win."""
        name, seconds = problem.writer.op.name, [math.inf] * len(plans)
        report(f"tuning {name}")
        trial, expected = Trial(self.device, problem, sizes), None
        for place, kernel in reversed(list(kernels.items())):
            taken, results = trial.run(kernel)
            expected = expected or results
            if all(map(agree, results, expected)):
                seconds[place] = taken
            else:
                complaint = f"On {self.device.name}, {name} gives other results with {plans[place]}, which is dropped."
                warnings.warn(complaint, RuntimeWarning, stacklevel=1)
        return seconds
