"""The product of a mixture of experts, in the form that has a kernel."""

from dataclasses import dataclass

import numpy as np

from fusile.errors import OperandError
from fusile.ir.dims import Size, static
from fusile.ir.dtypes import Array
from fusile.ir.shape import Shape
from fusile.targets.cpu.ops.packed import Blocked, PackedMatMul
from fusile.targets.cpu.ops.packed_quantized import PackedDequantizingMatMul


@dataclass(frozen=True, kw_only=True)
class RoutedMatMul(Blocked, name="routed_matmul"):
    """`op(a, experts, *stacks)[row]` is the `product` of `a[row]` with what each stack holds at `experts[row]`.

    With a `group`, the weights are quantized. It is quick if the rows of an expert are neighbours.
    """

    columns: Size
    group: int = 0
    per_line: int = 1

    @property
    def product(self) -> Blocked:
        shared = {name: value for name, value in self.attributes.items() if name not in ("group", "per_line")}
        return PackedDequantizingMatMul(**self.attributes) if self.group else PackedMatMul(**shared)

    def infer(self, a: Shape, *others: Shape) -> Shape:
        return Shape(a.dtype, (a.dims[0], self.columns))

    def evaluate(self, a: Array, *others: Array) -> Array:
        experts, *stacks = others
        result = np.empty((len(a), static(self.columns)), a.dtype)
        for expert in np.unique(experts):
            if not 0 <= expert < len(stacks[0]):
                raise OperandError(f"there is no group {expert} among {len(stacks[0])}", 1)
            rows = experts == expert
            result[rows] = self.product.evaluate(a[rows], *(stack[expert] for stack in stacks))
        return result

    def flops(self, result: Shape, a: Shape, *others: Shape) -> Size:
        return 2 * result.elements * a.dims[-1]
