"""The operators of a lowered program, in which every buffer is explicit."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fusile.errors import FusileError
from fusile.ir.dims import Size
from fusile.ir.dtypes import Array
from fusile.ir.evaluate import read_only
from fusile.ir.guards import Guard
from fusile.ir.op import Op, Transfer, Wrapper
from fusile.ir.region import Region
from fusile.ir.shape import Shape


@dataclass(frozen=True)
class Lowered(Wrapper, name="lowered"):
    """A kernel that writes `op`'s result into its last operand.

    The result has the layout that `op` gives it, and `adjust_allocation` makes the buffer match. If `pinned`, the
    buffer's layout rules instead.
    """

    pinned: bool = False
    pure = False

    def infer(self, *inputs: Shape) -> Shape:
        if not inputs:
            raise FusileError("it needs a buffer for its result")
        return inputs[-1] if self.pinned else self.op.infer(*inputs[:-1])

    def requires(self, *inputs: Shape) -> Iterator[Guard]:
        yield from self.op.requires(*inputs[:-1])

    def evaluate(self, *inputs: Array) -> Array:
        inputs[-1][...] = self.op.evaluate(*inputs[:-1])
        return inputs[-1]

    def flops(self, result: Shape, *inputs: Shape) -> Size:
        return self.op.flops(result, *inputs[:-1])

    def accepts(self, *inputs: Shape) -> bool:
        return self.op.accepts(*inputs[:-1])

    @property
    def writes_into(self) -> int:
        return -1

    def overwritable(self, *inputs: Shape) -> Iterable[int]:
        return () if self.pinned else self.op.overwritable(*inputs[:-1])


@dataclass(frozen=True)
class InPlace(Wrapper, name="inplace"):
    """`op`, with its result written over one of its own operands."""

    operand: int = 0
    pure = False

    def infer(self, *inputs: Shape) -> Shape:
        if self.operand not in self.op.overwritable(*inputs):
            raise FusileError(f"{self.op.name} cannot overwrite operand {self.operand}")
        return inputs[self.operand]

    def requires(self, *inputs: Shape) -> Iterator[Guard]:
        yield from self.op.requires(*inputs)

    def evaluate(self, *inputs: Array) -> Array:
        target = inputs[self.operand]
        others = [x if index == self.operand else read_only(x) for index, x in enumerate(inputs)]
        target[...] = self.op.evaluate(*others)
        return target

    def flops(self, result: Shape, *inputs: Shape) -> Size:
        return self.op.flops(result, *inputs)

    @property
    def writes_into(self) -> int:
        return self.operand


@dataclass(frozen=True)
class Join(Op, name="join"):
    """`join(buffer, *parts)`: the buffer, once the kernels that write its parts along `axis` have run."""

    axis: int
    pure = False

    def infer(self, buffer: Shape, *parts: Shape) -> Shape:
        return buffer

    def evaluate(self, buffer: Array, *parts: Array) -> Array:
        return buffer

    def view_of(self, buffer: Shape, *parts: Shape) -> int:
        return 0

    def backward_region(self, operand: int, region: Region, inputs: Sequence[Shape]) -> Region:
        return region if operand == 0 else super().backward_region(operand, region, inputs)


class CopyToDevice(Transfer, name="copy_to_device"):
    """`copy_to_device(x, buffer)`"""

    def infer(self, x: Shape, buffer: Shape) -> Shape:
        return buffer

    def evaluate(self, x: Array, buffer: Array) -> Array:
        buffer[...] = x
        return buffer

    @property
    def writes_into(self) -> int:
        return 1


class CopyFromDevice(Transfer, name="copy_from_device"):
    """A new array on the host."""

    def infer(self, x: Shape) -> Shape:
        return x.as_standard()

    def evaluate(self, x: Array) -> Any:
        return x.copy()

    def accepts(self, x: Shape) -> bool:
        return x.standard


def unwrapped(op: Op) -> Op:
    """What a lowered or in-place instruction computes."""
    return op.op if isinstance(op, Wrapper) else op
