"""Linear algebra beyond the plain matrix product."""

from collections.abc import Iterator

import numpy as np

from fusile.errors import FusileError, OperandError
from fusile.ir.dims import Size
from fusile.ir.dtypes import FLOAT64, Array, is_float
from fusile.ir.guards import Guard
from fusile.ir.op import Op
from fusile.ir.shape import Shape
from fusile.ops.indexing import check_index_type
from fusile.ops.matmul import MatMul
from fusile.ops.pointwise import number_type


class Determinant(Op, name="determinant"):
    """Of the last two axes."""

    def infer(self, x: Shape) -> Shape:
        if x.rank < 2 or not is_float(x.dtype):
            raise FusileError(f"it takes matrices of floats, not {x}")
        return Shape(x.dtype, x.dims[:-2])

    def requires(self, x: Shape) -> Iterator[Guard]:
        yield Guard(x.dims[-2], "==", x.dims[-1], "a matrix of {} by {} is not square")

    def evaluate(self, x: Array) -> Array:
        return np.asarray(np.linalg.det(x.astype(FLOAT64)))


class GroupedMatMul(Op, name="grouped_matmul"):
    """`grouped_matmul(x, weights, groups)[row, choice]` is `x[row] @ weights[groups[row, choice]]`."""

    def infer(self, x: Shape, weights: Shape, groups: Shape) -> Shape:
        check_index_type(groups)
        if (x.rank, weights.rank, groups.rank) != (2, 3, 2):
            raise FusileError(f"it takes tensors of ranks 2, 3 and 2, not {x}, {weights} and {groups}")
        return Shape(number_type(x, weights), (*groups.dims, weights.dims[2]))

    def requires(self, x: Shape, weights: Shape, groups: Shape) -> Iterator[Guard]:
        yield Guard(x.dims[0], "==", groups.dims[0], "it has {} rows, but groups for {}")
        yield Guard(x.dims[1], "==", weights.dims[1], "a matrix of {} columns cannot multiply one of {} rows")

    def evaluate(self, x: Array, weights: Array, groups: Array) -> Array:
        result = np.empty((*groups.shape, weights.shape[2]), x.dtype)
        for group in np.unique(groups):
            if not 0 <= group < len(weights):
                raise OperandError(f"there is no group {group} among {len(weights)}", 2)
            rows, choices = np.nonzero(groups == group)
            result[rows, choices] = MatMul().evaluate(x[rows], weights[group])
        return result

    def flops(self, result: Shape, x: Shape, weights: Shape, groups: Shape) -> Size:
        return 2 * result.elements * x.dims[1]
