"""What an anchor's kernel does with a block of results while it is in registers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from fusile.ir.module import Instruction, ancestors
from fusile.targets.gpu.codegen.kernel import Kernel
from fusile.targets.gpu.codegen.tensor import Span, Tensor
from fusile.targets.gpu.codegen.value import Value
from fusile.targets.gpu.kernels.pointwise import emit_chain


@dataclass(frozen=True)
class Chain:
    """The pointwise steps from `anchor` to `last`, which may read further tensors."""

    kernel: Kernel
    anchor: Instruction
    last: Instruction
    tensors: Mapping[Instruction, Tensor]
    quick: bool

    def at(self, *spans: Span, early: bool = False) -> Callable[[Value], Value]:
        """The chain as a function of the anchor's block. If `early`, its operands are fetched here already."""
        k = self.kernel

        def read(parameter: Instruction) -> Value:
            return self.tensors[parameter].broadcast_to(self.anchor.dims).at(*spans).load()

        steps = ancestors(self.last, stop=lambda at: at is self.anchor)
        known = {at: read(at) for at in steps if early and at in self.tensors}

        def apply(block: Value) -> Value:
            first = k.let(block if self.quick else k.rounded(block, self.anchor.dtype))
            return emit_chain(k, self.last, {self.anchor: first, **known}, read, self.quick)

        return apply


@dataclass(frozen=True)
class Epilogue:
    chain: Chain
    result: Tensor

    def at(self, *spans: Span, early: bool = False) -> Callable[[Value], None]:
        """A function that takes the anchor's block through the chain, and stores the outcome."""
        apply = self.chain.at(*spans, early=early)
        return lambda block: self.result.at(*spans).store(apply(block))
