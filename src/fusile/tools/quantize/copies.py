"""Copies of the float module: with layers replaced, and with probes that let us look inside."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from fusile.ir.builtins import Literal
from fusile.ir.dtypes import BOOL, FLOAT32, Array, DType
from fusile.ir.module import Instruction, Module
from fusile.ir.op import Op
from fusile.ir.shape import Shape
from fusile.ops.control import Control, nested
from fusile.ops.matmul import Contraction
from fusile.ops.pointwise import Add, Where
from fusile.ops.quantize import DequantizeLinear, QuantizeLinear
from fusile.ops.views import View
from fusile.ops.window import MaxPool
from fusile.passes import lower_precision, merge_common_subexpressions
from fusile.tools.quantize.inputs import Transform
from fusile.tools.quantize.layers import Layer
from fusile.tools.quantize.schemes import Replacement

Replacements = Mapping[Layer, Replacement]
Twins = Mapping[Instruction, Instruction]
Watchers = Mapping[Instruction, Callable[[Array], None]]


@dataclass(frozen=True)
class _Probe(Op):
    """Calls a function with its operands, which are valid only meanwhile, and gives the truth of its answer."""

    function: Callable[..., Any]
    mnemonic, pure = "probe", False

    def infer(self, *operands: Shape) -> Shape:
        return Shape(BOOL)

    def evaluate(self, *operands: Array) -> bool:
        return bool(self.function(*operands))

    @property
    def essential(self) -> bool:
        return True


def _edited(module: Module, watchers: Watchers, edit: Callable[[Module, Twins], None]) -> Module:
    """A copy, in which `edit` has changed each module. It is told the twin of each instruction of that module."""
    inside = partial(_edited, watchers=watchers, edit=edit)
    copy = module.copy(lambda op: op.with_bodies(inside) if isinstance(op, Control) else op)
    twins = dict(zip(module, copy, strict=True))
    copy.seal()
    for at in filter(watchers.__contains__, twins):
        _watch(copy, twins[at], watchers[at])
    edit(copy, twins)
    merge_common_subexpressions(copy)
    return copy


def _watch(module: Module, x: Instruction, watcher: Callable[[Array], None]) -> None:
    module.insert(_Probe(watcher)(x), before=module.after(x))


def _within(twins: Twins, replacements: Replacements) -> Replacements:
    return {layer: replacement for layer, replacement in replacements.items() if layer.core in twins}


def watched(module: Module, watchers: Watchers) -> Module:
    """Each watcher is shown every value that its instruction takes."""
    return _edited(module, watchers, lambda copy, twins: None)


def narrowed(
    module: Module, layers: Collection[Layer], watchers: Watchers, dtype: DType, operators: Collection[str]
) -> Module:
    """Beside `layers`, products of two computed tensors are narrowed too, as in attention."""
    weightless = (at for at in nested(module) if isinstance(at.op, Contraction) and not _is_constant(at.inputs[1]))
    chosen = {*(layer.core for layer in layers), *(at for at in weightless if at.op.name in operators)}

    def edit(copy: Module, twins: Twins) -> None:
        lower_precision(copy, dtype, {twins[at] for at in chosen if at in twins}.__contains__)

    return _edited(module, watchers, edit)


def _is_constant(weights: Instruction) -> bool:
    """A literal, or one that is quantized already."""
    while isinstance(weights.op, View | DequantizeLinear):
        weights = weights.inputs[0]
    return isinstance(weights.op, Literal)


def quantized(module: Module, replacements: Replacements, watchers: Watchers) -> Module:
    def edit(copy: Module, twins: Twins) -> None:
        own = _within(twins, replacements)
        pools = []
        for x, layer in _stored_only_as_bytes(own).items():
            stored = own[layer].stored_input
            assert stored
            pools += [twins[x]] * isinstance(x.op, MaxPool)
            for reader in x.readers:
                if isinstance(reader.op, Add):
                    _read_stored(copy, twins[reader], twins[x], stored)
        for layer, replacement in own.items():
            copy.substitute(twins[layer.result], replacement.build(layer.input_of(twins[layer.core])))
        for pool in pools:  # rounding commutes with a maximum, so the pool can work on bytes
            for at in [at for at in pool.readers if isinstance(at.op, QuantizeLinear)]:
                copy.substitute(at, pool.reading(at.reading(*pool.inputs, *at.inputs[1:])))

    return _edited(module, watchers, edit)


def _stored_only_as_bytes(replacements: Replacements) -> dict[Instruction, Layer]:
    """The convolutions' inputs whose floats nothing needs to write, since their other readers are just residuals.

    That saves much of a convolutional network's memory traffic. In a transformer it would cost too much accuracy.
    """
    sharing = {
        layer.core: layer
        for layer, replacement in replacements.items()
        if replacement.stored_input and layer.is_convolution and layer.input.dtype == FLOAT32
    }
    return {
        layer.input: layer
        for layer in sharing.values()
        if all(reader in sharing or isinstance(reader.op, Add) for reader in layer.input.readers)
    }


def _read_stored(module: Module, reader: Instruction, x: Instruction, stored: Transform) -> None:
    rounded = module.insert(stored(x), before=reader, origins=x.origins)
    module.set_inputs(reader, [rounded if operand is x else operand for operand in reader.inputs])


def side_by_side(module: Module, replacements: Replacements, watchers: Watchers, others: Watchers) -> Module:
    """The float module. `others` see, in place of a layer's result, that of its replacement for the same input."""

    def edit(copy: Module, twins: Twins) -> None:
        for layer, replacement in _within(twins, replacements).items():
            other = copy.insert(replacement.build(twins[layer.input]), before=twins[layer.result])
            _watch(copy, other, others[layer.result])

    return _edited(module, watchers, edit)


def switchable(module: Module, replacements: Replacements, is_quantized: Callable[[Layer], bool]) -> Module:
    """Each layer asks as it runs whether it is quantized, so that one compilation serves every choice."""

    def edit(copy: Module, twins: Twins) -> None:
        for layer, replacement in _within(twins, replacements).items():
            switch, result = _Probe(partial(is_quantized, layer))(), twins[layer.result]
            copy.substitute(result, Where()(switch, replacement.build(layer.input_of(twins[layer.core])), result))

    return _edited(module, {}, edit)
