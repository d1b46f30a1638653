"""Indices that come from data. A kernel skips a bad one, and reports it in host memory."""

from fusile.ir.dims import Size
from fusile.ir.dtypes import INT64
from fusile.targets.gpu.codegen.kernel import Kernel
from fusile.targets.gpu.codegen.tensor import Tensor
from fusile.targets.gpu.codegen.value import Value, constant, every

FAULTS = "faults"
"""For each operand, a flag and the index from it that was out of range."""


def checked_index(
    k: Kernel, operand: int, index: Value, size: Size, from_end: bool, inside: Value | None
) -> tuple[Value, Value]:
    """The place on an axis of `size`, and whether there is one."""
    index = k.let(index.to(INT64), "index")
    valid = k.let((index >= k.index(-size if from_end else 0)) & (index < k.index(size)), "valid")
    report = Tensor.scratch(k, FAULTS, INT64, 0).moved(index * 0 + 2 * operand).masked(every([~valid, inside]))
    report.store(constant(1, INT64))
    report.moved(1).store(index)
    return (index < 0).select(index + k.index(size), index).to(k.index_type), valid
