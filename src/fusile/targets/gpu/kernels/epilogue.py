"""What an anchor's kernel does with a block of results while it is in registers."""

from collections.abc import Mapping
from dataclasses import dataclass

from fusile.ir.module import Instruction
from fusile.targets.gpu.codegen.tensor import Span, Tensor
from fusile.targets.gpu.codegen.value import Value
from fusile.targets.gpu.kernels.pointwise import emit_chain


@dataclass(frozen=True)
class Chain:
    """The pointwise steps from `anchor` to `last`, which may read further tensors."""

    anchor: Instruction
    last: Instruction
    tensors: Mapping[Instruction, Tensor]
    quick: bool

    def apply(self, block: Value, *spans: Span) -> Value:
        k = next(iter(self.tensors.values())).kernel

        def read(parameter: Instruction) -> Value:
            return self.tensors[parameter].broadcast_to(self.anchor.dims).at(*spans).load()

        return emit_chain(k, self.last, {self.anchor: k.let(k.rounded(block, self.anchor.dtype))}, read, self.quick)


@dataclass(frozen=True)
class Epilogue:
    chain: Chain
    result: Tensor

    def finish(self, block: Value, *spans: Span) -> None:
        self.result.at(*spans).store(self.chain.apply(block, *spans))
