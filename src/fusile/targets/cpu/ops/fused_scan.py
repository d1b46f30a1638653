"""The operator that `fuse_scans` makes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fusile.ir.dims import Size, all_static
from fusile.ir.dtypes import Array
from fusile.ir.evaluate import evaluate
from fusile.ir.module import Module
from fusile.ir.op import Op
from fusile.ir.shape import Shape, TupleShape


@dataclass(frozen=True)
class FusedScan(Op, name="fused_scan"):
    """`fused_scan(*states, *scanned, *constant)`: a scan in which no row of the states depends on another.

    A row is all of the last axis. The results are the last states, and then the body's other results, stacked.
    """

    body: Module
    carried: int
    scanned: int
    least_tasks: int

    @property
    def result_count(self) -> int:
        return len(self.body.results)

    def infer(self, *inputs: Shape) -> Shape:
        states, rows = self.body.results[: self.carried], self.body.results[self.carried :]
        stacks = (Shape(row.dtype, (inputs[self.carried].dims[0], *row.dims)) for row in rows)
        shapes = [*(state.shape.as_standard() for state in states), *stacks]
        return shapes[0] if len(shapes) == 1 else TupleShape(*shapes)

    def evaluate(self, *inputs: Array) -> Any:
        states, rest = list(inputs[: self.carried]), inputs[self.carried :]
        stacks = [np.empty((len(rest[0]), *all_static(x.dims)), x.dtype) for x in self.body.results[self.carried :]]
        for step, rows in enumerate(zip(*rest[: self.scanned], strict=True)):
            results = evaluate(self.body, [*states, *rows, *rest[self.scanned :]])
            states = results[: self.carried]
            for stack, row in zip(stacks, results[self.carried :], strict=True):
                stack[step] = row
        return (*states, *stacks) if self.result_count > 1 else states[0]

    def flops(self, result: Shape, *inputs: Shape) -> Size:
        return inputs[self.carried].dims[0] * sum(at.op.flops(at.shape, *at.input_shapes) for at in self.body)

    def accepts(self, *inputs: Shape) -> bool:
        return all(x.dims[-1:] in ((), (1,)) or x.strides[-1] == 1 for x in inputs[self.carried :])
