"""Each kernel's speed against its operations per byte, under the machine's limits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fusile.targets import Limits
from fusile.tools.perf import KernelTime

_MARGIN = 2  # the least ratio between a value and the end of its axis


@dataclass(frozen=True)
class LogAxis:
    low: float
    high: float

    @staticmethod
    def around(values: Sequence[float]) -> "LogAxis":
        return LogAxis(min(values, default=1) / _MARGIN, max(values, default=1) * _MARGIN)

    def place(self, value: float) -> float:
        """From 0 to 1."""
        return math.log(value / self.low) / math.log(self.high / self.low)

    @property
    def ticks(self) -> dict[str, float]:
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)))
        values = (digit * 10.0**power for power in powers for digit in ((1, 2, 5) if len(powers) <= 3 else (1,)))
        return {f"{value:g}": self.place(value) for value in values if self.low <= value <= self.high}


class Roofline:
    """Points lie in the unit square. A kernel that does no arithmetic has none."""

    def __init__(self, kernels: Sequence[KernelTime], limits: Limits | None) -> None:
        rates = {
            index: (kernel.flops / kernel.bytes_moved, kernel.gflops)
            for index, kernel in sorted(enumerate(kernels), key=lambda pair: -pair[1].milliseconds)
            if kernel.flops and kernel.bytes_moved
        }
        ridge = [(limits.gflops / limits.gigabytes_per_second, limits.gflops)] if limits else []
        self.limits = limits
        self.x, self.y = (LogAxis.around([point[axis] for point in (*rates.values(), *ridge)]) for axis in (0, 1))
        self.dots = {index: self._point(*rate) for index, rate in rates.items()}  # the slow first, to lie behind
        self.roof = []
        if limits:
            # The slope enters through the left side or through the floor.
            entry = max(self.x.low, self.y.low / limits.gigabytes_per_second)
            corners = (entry, entry * limits.gigabytes_per_second), *ridge, (self.x.high, limits.gflops)
            self.roof = [self._point(*corner) for corner in corners]

    def _point(self, intensity: float, gflops: float) -> tuple[float, float]:
        return self.x.place(intensity), self.y.place(gflops)
