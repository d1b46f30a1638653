"""Finding the layers of a program: the instructions that have weights to quantize."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from fusile.ir.builtins import Literal
from fusile.ir.dims import all_static
from fusile.ir.dtypes import FLOAT32, Array, is_float
from fusile.ir.module import Instruction, Module
from fusile.ops.control import Scan, nested
from fusile.ops.indexing import Gather
from fusile.ops.matmul import MatMul
from fusile.ops.pointwise import Add
from fusile.ops.window import Convolution

OPERATORS = ("convolution", "matmul", "gather")
_LEAST_TABLE_WIDTH = 16  # a narrower row is no embedding, and would not pay for its scale
_DIRECTIONS = 2  # of a recurrent layer. A higher stack of constants is rather one for each head of attention


@dataclass(frozen=True, eq=False)
class Layer:
    """A convolution or a matrix product with constant weights, and its bias; or a look-up in a table of embeddings."""

    name: str
    core: Instruction
    bias: Instruction | None = None  # the addition of a constant for each channel, if that alone reads the core
    recurs: bool = False  # whether it is a step of a scan

    @property
    def operator(self) -> str:
        return self.core.op.name

    @property
    def is_table(self) -> bool:
        return isinstance(self.core.op, Gather)

    @property
    def is_convolution(self) -> bool:
        return isinstance(self.core.op, Convolution)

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
    def constant(self) -> Instruction:
        return self.core.inputs[not self.is_table]

    @property
    def dims(self) -> tuple[int, ...]:
        """Of the weights."""
        return all_static(self.constant.dims)

    @property
    def weights(self) -> Array:
        data: Array = self.constant.op.evaluate()
        return data.astype(FLOAT32, copy=False)

    @property
    def matrices(self) -> Array:
        """As [stack, depth, channels]: a matrix for each group or direction. A table's rows are its channels."""
        if isinstance(op := self.core.op, Convolution):
            return self.weights.reshape(op.groups, self.dims[0] // op.groups, -1).swapaxes(1, 2)
        return self.weights.T[np.newaxis] if self.is_table else self.weights.reshape(-1, *self.dims[-2:])

    @property
    def channel_axis(self) -> int:
        """Of the input and of the result."""
        return 1 if self.is_convolution else self.core.shape.rank - 1

    def as_bias(self, values: Array) -> Array:
        """From [stack, channels] to the dimensions under which they broadcast over the result."""
        if self.is_convolution:
            return values.reshape(-1, *[1] * (len(self.dims) - 2))
        return values[0] if len(self.dims) == 2 else values[:, np.newaxis]


def all_layers(module: Module) -> Iterator[Layer]:
    """In branches and loops too. Each is named after its node, with a number if that name is taken."""
    seen, instructions = Counter[str](), dict.fromkeys(nested(module))
    steps = {step for at in instructions if isinstance(at.op, Scan) for step in at.op.body}
    for at in filter(_has_weights, instructions):
        name = (at.origins[0].name if at.origins else "") or at.op.name
        seen[name] += 1
        layer = Layer(name if seen[name] == 1 else f"{name}#{seen[name]}", at, recurs=at in steps)
        yield replace(layer, bias=_bias_after(layer))


def families(layers: Iterable[Layer]) -> list[list[Layer]]:
    """The layers that are quantized together.

    They are those that read the same input in the same way, and their twins in other branches. A merged decoder has
    each weight in both, though the samples may take only one.
    """
    readers = defaultdict[Hashable, list[Layer]](list)
    for layer in layers:
        window = layer.dims[2:] if layer.is_convolution else layer.dims[:-2]
        readers[layer if layer.is_table else (layer.input, layer.core.op, window)].append(layer)
    twins, repeats = defaultdict[Hashable, list[Layer]](list), Counter[Hashable]()
    for siblings in readers.values():
        weights = frozenset(
            (layer.operator, len(layer.matrices), layer.constant.op, layer.recurs) for layer in siblings
        )
        repeats[place := (weights, id(siblings[0].core.module))] += 1
        twins[weights, repeats[place]] += siblings
    return list(twins.values())


def _has_weights(at: Instruction) -> bool:
    match at:
        case Instruction(Convolution(), [_, Instruction(Literal(weights))]):
            fits = True
        case Instruction(MatMul(repeat=1), [_, Instruction(Literal(weights))]):
            plain = weights.ndim == 2 or (weights.ndim == 3 and len(weights) <= _DIRECTIONS)
            fits = plain and weights.shape[-2] > 1  # an outer product is how positions become angles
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
            stacked = not layer.is_convolution and len(layer.dims) == 3
            along = {layer.channel_axis, layer.channel_axis - 2 * stacked}
            for constant in addition.inputs:
                sizes = enumerate(constant.dims, addition.shape.rank - constant.shape.rank)
                if isinstance(constant.op, Literal) and all(n == 1 or axis in along for axis, n in sizes):
                    return addition
    return None
