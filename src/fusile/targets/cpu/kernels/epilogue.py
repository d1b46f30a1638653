"""What an anchor's kernel does with each result while it is in registers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from fusile.ir.module import Instruction, ancestors
from fusile.ops.pointwise import FloatFunction, Pow
from fusile.targets.cpu.codegen.tensor import Index, Tensor
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.kernels.pointwise import emit_chain


@dataclass(frozen=True)
class Epilogue:
    """Assigning to an index runs the pointwise chain from `anchor` to `last` there, and stores the outcome."""

    anchor: Instruction
    last: Instruction
    parameters: Sequence[Instruction]
    tensors: Sequence[Tensor]  # the result, and then the parameters, all with the result's dimensions

    @property
    def result(self) -> Tensor:
        return self.tensors[0]

    @property
    def is_cheap(self) -> bool:
        """Whether a copy of its code for each vector of a tile is little."""
        steps = [at for at in ancestors(self.last, stop=lambda at: at is self.anchor) if at.inputs]
        return len(steps) <= 8 and not any(isinstance(at.op, FloatFunction | Pow) for at in steps)

    def over(self, tensors: Sequence[Tensor]) -> Self:
        """The same chain on other views of its tensors."""
        return replace(self, tensors=tensors)

    def map(self, view: Callable[[Tensor], Tensor]) -> Self:
        return self.over([view(tensor) for tensor in self.tensors])

    def __setitem__(self, index: Sequence[Index], value: Value) -> None:
        sources = dict(zip(self.parameters, self.tensors[1:], strict=True))
        self.result[index] = emit_chain(self.result.kernel, self.last, {self.anchor: value}, sources, index)
