"""The operators of a lowered program, in which every buffer is explicit."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from fusile.errors import FusileError
from fusile.ir.dims import Size
from fusile.ir.dtypes import Array
from fusile.ir.evaluate import read_only
from fusile.ir.guards import Guard
from fusile.ir.module import Instruction, Module
from fusile.ir.op import Op, Transfer, Wrapper
from fusile.ir.region import Region
from fusile.ir.shape import Shape, TupleShape

T = TypeVar("T")


@dataclass(frozen=True)
class Lowered(Wrapper, name="lowered"):
    """A kernel that writes `op`'s results into its last operands, a buffer for each.

    A lone result has the layout that `op` gives it, and `adjust_allocation` makes the buffer match. If `pinned`, the
    buffer's layout rules instead. So it does for several results, which are read through `written`.
    """

    pinned: bool = False
    pure = False

    def infer(self, *inputs: Shape) -> Shape:
        if len(inputs) < self.result_count:
            raise FusileError("it needs a buffer for its result")
        if self.result_count > 1:
            return TupleShape(*inputs[-self.result_count :])
        return inputs[-1] if self.pinned else self.op.infer(*inputs[:-1])

    def without_buffers(self, inputs: Sequence[T]) -> Sequence[T]:
        return inputs[: -self.result_count]

    def requires(self, *inputs: Shape) -> Iterator[Guard]:
        yield from self.op.requires(*self.without_buffers(inputs))

    def evaluate(self, *inputs: Array) -> Any:
        buffers, results = inputs[-self.result_count :], self.op.evaluate(*self.without_buffers(inputs))
        for buffer, result in zip(buffers, results if len(buffers) > 1 else [results], strict=True):
            buffer[...] = result
        return buffers if len(buffers) > 1 else buffers[0]

    def flops(self, result: Shape, *inputs: Shape) -> Size:
        return self.op.flops(result, *self.without_buffers(inputs))

    def accepts(self, *inputs: Shape) -> bool:
        return self.op.accepts(*self.without_buffers(inputs))

    @property
    def writes_into(self) -> int:
        return -1

    def overwritable(self, *inputs: Shape) -> Iterable[int]:
        return () if self.pinned else self.op.overwritable(*self.without_buffers(inputs))


@dataclass(frozen=True)
class Written(Op, name="written"):
    """`written(buffer, kernel)`: the buffer, once a kernel of several results has put the one of this `index` there.

    That buffer may be one of the kernel's own operands, which is how such a kernel works in place.
    """

    index: int
    pure = False

    def infer(self, buffer: Shape, kernel: Shape) -> Shape:
        return buffer

    def evaluate(self, buffer: Array, *kernel: Any) -> Array:
        return buffer

    def view_of(self, buffer: Shape, kernel: Shape) -> int:
        return 0

    def backward_region(self, operand: int, region: Region, inputs: Sequence[Shape]) -> Region:
        return region if operand == 0 else super().backward_region(operand, region, inputs)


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


def operands_of(at: Instruction) -> Sequence[Instruction]:
    """What an instruction computes from: its inputs, less the buffers that lowering has added."""
    return at.op.without_buffers(at.inputs) if isinstance(at.op, Lowered) else at.inputs


def results_of(at: Instruction) -> Sequence[Instruction]:
    """The values whose memory a lowered or in-place instruction writes. Its kernel takes these, then the operands."""
    return at.inputs[-at.op.result_count :] if isinstance(at.op, Lowered) and at.op.result_count > 1 else (at,)


def redirect_result(value: Instruction, buffer: Instruction) -> None:
    """Has the kernel behind a lowered or `written` value put it into another buffer, whose layout then rules."""
    module = value.module
    assert isinstance(module, Module)
    if isinstance(value.op, Written):
        own, kernel = value.inputs
        place = value.op.index - kernel.op.result_count
        module.set_inputs(value, [buffer, kernel])
    else:
        assert isinstance(value.op, Lowered)
        own, kernel, place = value.inputs[-1], value, -1
        value.op = replace(value.op, pinned=True)
    inputs = list(kernel.inputs)
    inputs[place] = buffer
    module.set_inputs(kernel, inputs)
    if not own.readers:
        module.remove(own)
