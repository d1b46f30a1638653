"""Finding the layers of a program: the instructions that have weights to quantize."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fusile.ir.builtins import Literal
from fusile.ir.dtypes import FLOAT32, Array, is_float
from fusile.ir.module import Instruction, Module
from fusile.ops.indexing import Gather
from fusile.ops.matmul import MatMul
from fusile.ops.pointwise import Add
from fusile.ops.window import Convolution

OPERATORS = ("convolution", "matmul", "gather")
_LEAST_TABLE_WIDTH = 16  # a narrower row is no embedding, and would not pay for its scale


@dataclass(frozen=True, eq=False)
class Layer:
    """A convolution or a matrix product with constant weights, and its bias; or a look-up in a table of embeddings."""

    name: str
    core: Instruction
    bias: Instruction | None  # the addition of a constant for each channel, if that alone reads the core

    @property
    def operator(self) -> str:
        return self.core.op.name

    @property
    def is_table(self) -> bool:
        return isinstance(self.core.op, Gather)

    @property
    def input(self) -> Instruction:
        return self.input_of(self.core)

    def input_of(self, core: Instruction) -> Instruction:
        """The input of this layer's core, or of its twin in a copy of the module."""
        return core.inputs[self.is_table]

    @property
    def result(self) -> Instruction:
        return self.bias or self.core

    @property
    def weights(self) -> Array:
        data: Array = self.core.inputs[not self.is_table].op.evaluate()
        return data.astype(FLOAT32, copy=False)

    @property
    def channel_axis(self) -> int:
        """Of the input and of the result."""
        return 1 if isinstance(self.core.op, Convolution) else self.core.shape.rank - 1

    @property
    def channel_dims(self) -> tuple[int, ...]:
        """The dimensions under which a vector broadcasts along the result's channels."""
        return (-1, *[1] * (self.core.shape.rank - 1 - self.channel_axis))


def copied(module: Module) -> tuple[Module, dict[Instruction, Instruction]]:
    """A copy to edit, and each instruction's twin in it, by which to find the layers there."""
    copy = module.copy()
    return copy, dict(zip(module, copy, strict=True))


def all_layers(module: Module) -> Iterator[Layer]:
    """Each is named after its node, with a number if that name is taken."""
    seen = Counter[str]()
    for at in filter(_has_weights, module):
        name = (at.origins[0].name if at.origins else "") or at.op.name
        seen[name] += 1
        layer = Layer(name if seen[name] == 1 else f"{name}#{seen[name]}", at, None)
        yield Layer(layer.name, at, _bias_after(layer))


def _has_weights(at: Instruction) -> bool:
    match at:
        case Instruction(Convolution(), [_, Instruction(Literal(weights))]):
            fits = True
        case Instruction(MatMul(), [_, Instruction(Literal(weights))]):
            fits = weights.ndim == 2 and len(weights) > 1  # an outer product is how positions become angles
        case Instruction(Gather(axis=0), [Instruction(Literal(weights)), _]):
            fits = weights.ndim == 2 and weights.shape[1] >= _LEAST_TABLE_WIDTH
        case _:
            return False
    if not (fits and is_float(weights.dtype) and weights.size):
        return False
    return bool(np.abs([weights.min(), weights.max()]).max() <= np.finfo(FLOAT32).max)  # no scale covers inf or NaN


def _bias_after(layer: Layer) -> Instruction | None:
    match list(layer.core.readers):
        case [Instruction(Add()) as addition] if not layer.is_table and addition.dims == layer.core.dims:
            for constant in addition.inputs:
                sizes = enumerate(constant.dims, addition.shape.rank - constant.shape.rank)
                if isinstance(constant.op, Literal) and all(n == 1 or axis == layer.channel_axis for axis, n in sizes):
                    return addition
    return None
