"""Running one problem's kernels on made-up operands."""

from collections.abc import Hashable, Mapping

import numpy as np

from fusile.ir.dims import value_of
from fusile.ir.dtypes import FLOAT64, Array, DType, is_float
from fusile.ir.shape import Shape
from fusile.targets.gpu.kernels.writing import Problem, WrittenKernel, reach
from fusile.targets.gpu.runtime.device import Device, DeviceTensor, Memory
from fusile.targets.gpu.runtime.lineup import Entry, Lineup

_LAUNCHES = 8  # in a row, as a model's kernels run
_MOST_BYTES = 1 << 28  # for the copies of one operand
_ALIGNMENT = 256
_PERIOD = 65521  # elements; a prime, so that no two rows are alike
_TOLERANCE = 1 / 64  # of the largest result: a step or two of bfloat16 or of a byte


def _sample(count: int, dtype: DType, seed: int) -> Array:
    """Of so few bits that a sum of products is exact in any order."""
    steps = np.random.default_rng(seed).integers(-2, 3, min(count, _PERIOD))
    values = steps / 2 if is_float(dtype) else steps if dtype.kind == "i" else steps + 2
    return np.resize(values.astype(dtype), count)


def agree(actual: Array, expected: Array) -> bool:
    if np.array_equal(actual, expected):
        return True
    actual, expected = actual.astype(FLOAT64), expected.astype(FLOAT64)
    largest = np.abs(expected).max(initial=0, where=np.isfinite(expected))
    return np.allclose(actual, expected, rtol=0, atol=_TOLERANCE * largest, equal_nan=True)


class Trial:
    """Each launch has its own copy of the weights, which a model too has to fetch from memory."""

    def __init__(self, device: Device, problem: Problem, sizes: Mapping[str, int]) -> None:
        self._device, self._sizes = device, sizes
        self._blocks: dict[Hashable, Memory] = {}
        self._starts: list[list[int]] = []
        self._results: list[DeviceTensor] = []
        for place, (shape, _, constant, _) in enumerate(problem.arguments):
            size = (value_of(reach(shape), sizes) * shape.dtype.itemsize // _ALIGNMENT + 1) * _ALIGNMENT
            copies = min(_LAUNCHES, _MOST_BYTES // size + 1) if constant else 1
            backward = any(value_of(stride, sizes) < 0 for stride in shape.strides)
            count = (copies + backward) * size // shape.dtype.itemsize
            self._blocks[place] = device.allocate(count * shape.dtype.itemsize)
            self._starts.append([(launch % copies + backward) * size for launch in range(_LAUNCHES)])
            whole = device.view(self._blocks[place], 0, Shape(shape.dtype, [count]))
            if place < problem.op.result_count:
                self._results.append(whole)
            else:
                whole.assign(_sample(count, shape.dtype, place))

    def run(self, kernel: WrittenKernel) -> tuple[float, list[Array]]:
        """The time, and the results of a run that follows others, as in a model."""
        device, sizes = self._device, self._sizes
        blocks = self._blocks | {name: device.allocate(value_of(size, sizes)) for name, size in kernel.scratch.items()}
        scratch = [(name, 0) for name in kernel.scratch]
        entries = [Entry(kernel, [*enumerate(starts), *scratch]) for starts in zip(*self._starts, strict=True)]
        lineup = Lineup(device, entries)
        work = lineup.prepared(sizes, lambda owner: (blocks[owner], 0)).work
        seconds = device.seconds(work)
        for result in self._results:
            result.clear()
        work()
        return seconds, list(map(np.asarray, self._results))
