"""Attention as one operator, which never stores its scores."""

from dataclasses import dataclass
from typing import Literal as OneOf

import numpy as np

from fusile.ir.dims import Size
from fusile.ir.dtypes import FLOAT32, Array, finite_range
from fusile.ir.module import Module
from fusile.ir.shape import Shape
from fusile.ops.fused import Fused
from fusile.ops.matmul import Anchor, MatMul

MaskedRows = OneOf["NaN", "zero", "any NaN is zero"]


@dataclass(frozen=True)
class Attention(Anchor, name="online_attention"):
    """`online_attention(values, *operands)`: the softmax of `body(*operands)`, times the values.

    `masked_rows` tells what weights a row gets whose scores are all minus infinity.
    """

    body: Module
    repeat: int = 1
    masked_rows: MaskedRows = "NaN"

    @property
    def scores(self) -> Fused:
        return Fused(self.body)

    def infer(self, values: Shape, *operands: Shape) -> Shape:
        return MatMul(self.repeat).infer(Shape(values.dtype, self.body.results[0].dims), values)

    def evaluate(self, values: Array, *operands: Array) -> Array:
        scores, guarded = self.scores.evaluate(*operands).astype(FLOAT32), self.masked_rows == "zero"
        powers = np.exp(scores - scores.max(-1, keepdims=True, initial=finite_range(FLOAT32)[0]))
        weights = powers / np.maximum(powers.sum(-1, keepdims=True), np.float32(guarded))
        if self.masked_rows == "any NaN is zero":
            weights[np.isnan(weights)] = 0
        return MatMul(self.repeat).evaluate(weights.astype(values.dtype), values)

    def flops(self, result: Shape, values: Shape, *operands: Shape) -> Size:
        return self.scores.flops(result, *operands) + 2 * result.elements * values.dims[-2]
