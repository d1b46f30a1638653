"""Copies of the float module: with layers replaced, and with results that let us look inside."""

from collections.abc import Collection, Iterable, Mapping

from fusile.ir.builtins import Literal, Parameter
from fusile.ir.dtypes import BOOL, FLOAT32, DType
from fusile.ir.module import Instruction, Module
from fusile.ir.shape import Shape
from fusile.ops.matmul import Contraction
from fusile.ops.pointwise import Add, Where
from fusile.ops.quantize import DequantizeLinear
from fusile.ops.views import View
from fusile.ops.window import Convolution, MaxPool
from fusile.passes import lower_precision
from fusile.tools.quantize.layers import Layer, copied
from fusile.tools.quantize.schemes import Replacement, Transform

Replacements = Mapping[Layer, Replacement]


def tapped(module: Module, taps: Iterable[Layer]) -> tuple[Module, dict[Instruction, Instruction]]:
    """A copy that returns the results of `taps` after its own, and each instruction's twin in it."""
    copy, twins = copied(module)
    copy.set_inputs(copy.seal(), [*copy.results, *(twins[layer.result] for layer in taps)])
    return copy, twins


def narrowed(
    module: Module, layers: Collection[Layer], taps: Iterable[Layer], dtype: DType, operators: Collection[str]
) -> Module:
    """Beside `layers`, products of two computed tensors are narrowed too, as in attention."""
    copy, twins = tapped(module, taps)
    weightless = (at for at in module if isinstance(at.op, Contraction) and not _is_constant(at.inputs[1]))
    chosen = [*(layer.core for layer in layers), *(at for at in weightless if at.op.name in operators)]
    lower_precision(copy, dtype, {twins[at] for at in chosen}.__contains__)
    return copy


def _is_constant(weights: Instruction) -> bool:
    """A literal, or one that is quantized already."""
    while isinstance(weights.op, View | DequantizeLinear):
        weights = weights.inputs[0]
    return isinstance(weights.op, Literal)


def quantized(module: Module, replacements: Replacements, taps: Iterable[Layer]) -> Module:
    copy, twins = tapped(module, taps)
    for x, layer in _stored_only_as_bytes(replacements).items():
        stored = replacements[layer].stored_input
        assert stored
        if isinstance(x.op, MaxPool):  # rounding commutes with a maximum, so the pool can work on bytes
            _read_stored(copy, twins[x], twins[x].inputs[0], stored)
        for reader in x.readers:
            if isinstance(reader.op, Add):
                _read_stored(copy, twins[reader], twins[x], stored)
    for layer, replacement in replacements.items():
        copy.substitute(twins[layer.result], replacement.build(layer.input_of(twins[layer.core])))
    return copy


def _stored_only_as_bytes(replacements: Replacements) -> dict[Instruction, Layer]:
    """The convolutions' inputs whose floats nothing needs to write, since their other readers are just residuals.

    That saves much of a convolutional network's memory traffic. In a transformer it would cost too much accuracy.
    """
    sharing = {
        layer.core: layer
        for layer, replacement in replacements.items()
        if replacement.stored_input and isinstance(layer.core.op, Convolution) and layer.input.dtype == FLOAT32
    }
    return {
        layer.input: layer
        for layer in sharing.values()
        if all(reader in sharing or isinstance(reader.op, Add) for reader in layer.input.readers)
    }


def _read_stored(module: Module, reader: Instruction, x: Instruction, stored: Transform) -> None:
    rounded = module.insert(stored(x), before=reader, origins=x.origins)
    module.set_inputs(reader, [rounded if operand is x else operand for operand in reader.inputs])


def side_by_side(module: Module, replacements: Replacements) -> Module:
    """Returns each layer's float result, and then each replacement's result for the same input."""
    copy, twins = copied(module)
    others = [copy.insert(each.build(twins[layer.input])) for layer, each in replacements.items()]
    copy.set_inputs(copy.seal(), [*(twins[layer.result] for layer in replacements), *others])
    return copy


def switch_name(layer: Layer) -> str:
    return f"#quantize {layer.name}"


def switchable(module: Module, replacements: Replacements) -> Module:
    """An input for each layer says whether it is quantized, so that one compilation serves every choice."""
    copy, twins = copied(module)
    for layer, replacement in replacements.items():
        switch, result = Parameter(switch_name(layer), Shape(BOOL))(), twins[layer.result]
        copy.substitute(result, Where()(switch, replacement.build(layer.input_of(twins[layer.core])), result))
    return copy
