"""The kernel for random numbers: Philox of each element's position, under a key that the host draws for each launch."""

import math
from collections.abc import Sequence

import numpy as np

from fusile.ir.dtypes import INT64, DType, as_dtype
from fusile.ops.random import RandomNormal, RandomUniform
from fusile.targets.gpu.codegen.kernel import Kernel
from fusile.targets.gpu.codegen.tensor import Tensor, Walk, walks
from fusile.targets.gpu.codegen.value import Value
from fusile.targets.gpu.kernels.chains import own_block
from fusile.targets.gpu.kernels.registry import Writer, kernel
from fusile.targets.gpu.planning.plans import Plan, element_plans

KEY = "key"
_UINT32, _UINT64 = as_dtype("uint32"), as_dtype("uint64")


def _uniform(high: Value, low: Value, dtype: DType) -> Value:
    """Of as many bits as the type holds exactly, so never 1."""
    bits = int(np.finfo(dtype).nmant) + 1
    return (((high.to(_UINT64) << 32) | low.to(_UINT64)) >> 64 - bits).to(dtype) * 2.0**-bits


def _sine(angle: Value) -> Value:
    """Up to a right angle, by Taylor's series. The library's would need a stack, for angles that do not occur."""
    total = angle.like(0)
    for power in range(3 * angle.dtype.itemsize + 1, 0, -2):
        total = total.times_plus(angle * -angle, 1 / math.factorial(power))
    return total * angle


@kernel(RandomUniform, RandomNormal)
class Drawing(Writer):
    @property
    def paths(self) -> list[list[Walk]]:
        return [walks(self.result.dims, range(self.result.rank))]

    def plans(self, elements: int) -> Sequence[Plan]:
        return element_plans(1, elements, self.arch)

    def write(self, k: Kernel, plan: Plan, result: Tensor) -> None:
        rows, columns = own_block(k, plan, [], *self.paths)
        key, dtype = Tensor.scratch(k, KEY, INT64, 0, aligned=False).load(), self.result.dtype
        drawn = k.let(key.call("tl.randint4x", columns.position), "words")
        words = [Value(f"{drawn}[{at}]", _UINT32) for at in range(4)]
        number = _uniform(words[0], words[1], dtype)
        if isinstance(self.op, RandomNormal):  # after Box and Muller; half a turn has the sines of a whole one
            angle = k.let((_uniform(words[2], words[3], dtype) - 0.5) * math.pi, "angle")
            number = ((1 - number).call("libdevice.log") * -2.0).call("tl.sqrt") * _sine(angle)
        result.at(rows, columns).store(number)
