"""Choosing each kernel's plan: the likeliest few are compiled and timed, once, and the winner is remembered."""

import math
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import loky

from fusile.errors import FusileError
from fusile.ir.dims import value_of
from fusile.progress import report, reported
from fusile.storage.winners import Contest
from fusile.targets.gpu.codegen import jit
from fusile.targets.gpu.kernels.writing import Choices, Problem, WrittenKernel, reach
from fusile.targets.gpu.planning.plans import Plan
from fusile.targets.gpu.runtime.device import Device, Memory, Work

USUAL_CANDIDATES, THOROUGH_CANDIDATES = 5, 24
_LAUNCHES = 8  # in a row, as a model's kernels run
_MOST_TRIAL_BYTES = 1 << 28  # for the copies of one operand
_ALIGNMENT = 256


@dataclass
class Tuner:
    device: Device
    candidates: int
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
            subject = self.device.name, jit.VERSION, problem.write(plans[0], index_type).code, rounded_sizes
            contests.append(contest := Contest[Plan](subject, plans))
            winner = contest.winner()
            entrants.append([problem.write(plan, index_type) for plan in ([winner] if winner else plans)])
        codes = list(dict.fromkeys(kernel.code for kernels in entrants for kernel in kernels))
        fits = {}
        with ThreadPoolExecutor(loky.cpu_count()) as pool:  # Triton releases the GIL while it compiles
            for code, fitting in zip(codes, pool.map(lambda code: jit.fits(code, arch), codes), strict=True):
                fits[code] = fitting
                report(f"generating code: {len(fits)} of {len(codes)} kernels")
        for case, contest, kernels in zip(cases, contests, entrants, strict=True):
            if not any(fits[kernel.code] for kernel in kernels):
                raise FusileError(f"No kernel for {kernels[0].code.name} fits the shared memory of {self.device.name}.")
            if len(kernels) > 1:
                report(f"tuning {kernels[0].code.name}")
                trial = _Trial(self.device, case[0], sizes)
                seconds = [trial.seconds(kernel) if fits[kernel.code] else math.inf for kernel in kernels]
                kernels = [kernels[contest.plans.index(contest.decide(seconds))]]
            self._chosen[case] = kernels[0]


class _Trial:
    """Operands of zeros. Each launch has its own copy of the weights, which a model too has to fetch from memory."""

    def __init__(self, device: Device, problem: Problem, sizes: Mapping[str, int]) -> None:
        self.device, self.sizes = device, sizes
        self.pointers: list[list[object]] = []
        self._blocks: list[Memory] = []
        for shape, _, constant in problem.arguments:
            size = (value_of(reach(shape), sizes) * shape.dtype.itemsize // _ALIGNMENT + 1) * _ALIGNMENT
            copies = min(_LAUNCHES, _MOST_TRIAL_BYTES // size + 1) if constant else 1
            backward = any(value_of(stride, sizes) < 0 for stride in shape.strides)
            self._blocks.append(memory := device.allocate((copies + backward) * size))
            starts = ((launch % copies + backward) * size for launch in range(_LAUNCHES))
            self.pointers.append([device.pointer(memory, start, shape.dtype) for start in starts])

    def seconds(self, kernel: WrittenKernel) -> float:
        device, sizes = self.device, self.sizes
        scratch = [device.allocate(value_of(size, sizes)) for size in kernel.scratch.values()]
        types = [pointer.dtype for pointer in kernel.code.pointers[len(self.pointers) :]]
        others = [device.pointer(memory, 0, dtype) for memory, dtype in zip(scratch, types, strict=True)]
        others += [value_of(size, sizes) for size in kernel.sizes]
        launches = [
            jit.launch(kernel.code, device.arch, value_of(kernel.programs, sizes), [*tensors, *others])
            for tensors in zip(*self.pointers, strict=True)
        ]
        return device.seconds(in_turn(launches))


def in_turn(launches: Sequence[Work]) -> Work:
    def work() -> None:
        for launch in launches:
            launch()

    return work
