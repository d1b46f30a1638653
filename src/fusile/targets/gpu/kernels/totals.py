"""What a loop has combined so far."""

from fusile.ir.dtypes import is_float
from fusile.ops.pointwise import Add, Binary
from fusile.targets.common.summation import compensated_add
from fusile.targets.gpu.codegen.kernel import Kernel
from fusile.targets.gpu.codegen.value import Value
from fusile.targets.gpu.kernels.pointwise import EMITTERS


class Total:
    """A `long` sum of floats is compensated. That arithmetic is done while the next terms are on their way."""

    def __init__(self, k: Kernel, combine: Binary, neutral: Value, long: bool) -> None:
        self._kernel, self._combine, self._total = k, combine, k.variable(neutral, "total")
        compensated = long and isinstance(combine, Add) and is_float(neutral.dtype)
        self._lost = k.variable(neutral, "lost") if compensated else None

    @property
    def value(self) -> Value:
        return self._total.value

    def take_product(self, a: Value, b: Value) -> None:
        """Into a sum."""
        if self._lost is None and is_float(a.dtype):
            self._total.value = a.times_plus(b, self.value)
        else:
            self.take(a * b)

    def take(self, term: Value) -> None:
        if self._lost is None:
            self._total.value = EMITTERS[type(self._combine)](self.value, term)
        else:
            self._total.value, self._lost.value = map(
                self._kernel.let, compensated_add(self.value, self._lost.value, term)
            )
