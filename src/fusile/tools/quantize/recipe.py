"""The user's choice of mode and options, and what it does to a module."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from numbers import Real

from fusile.errors import FusileError
from fusile.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, UINT8, Array
from fusile.ir.module import Module
from fusile.targets.cpu.codegen.isa import host_isa
from fusile.targets.cpu.microkernels.catalogue import microkernels_for
from fusile.tools.quantize import copies, schemes
from fusile.tools.quantize.inputs import (
    Storage,
    balanced_bytes,
    block_for,
    dynamic_bytes,
    fixed_bytes,
    fixed_float8,
    image_bytes,
    in_blocks,
)
from fusile.tools.quantize.layers import OPERATORS, Layer, all_layers
from fusile.tools.quantize.rounding import FP8, INT4, Format
from fusile.tools.quantize.schemes import Replacement, Scheme
from fusile.tools.quantize.statistics import Inputs, Moments, Range

MODES = ("int8", "int8-dynamic", "int8-weights", "int4-dynamic", "int4-weights", "fp8", "fp16", "bf16")
_GROUPED = "int8-weights", "int4-dynamic", "int4-weights"
_NARROW_FLOATS = {"fp16": FLOAT16, "bf16": BFLOAT16}
_INT4_GROUP = 32
_LEAST_GROUP = 8
_PLACES_PER_ROW, _AMPLE_ROWS = 16, 128  # fewer rows, as a classifier's head may see, do not tell a product's range
_LEAST_ROWS = 8  # of a table. Fewer save next to nothing, and every token would carry the same error

# AVX2 adds products of bytes in 16 bits. A few large weights cost it little, as they spill into lines of their own.
# Products of blocks have no such lines.
_SPILLING, _SEVEN_BITS = Format.int8(spread=19), Format.int8(64)


@dataclass(frozen=True)
class Recipe:
    mode: str
    percentile: float
    group_size: int | None
    operators: Collection[str]
    exclude: Collection[str]

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise FusileError(f"There is no mode {self.mode!r}; choose from {list(MODES)}.")
        if not (isinstance(self.percentile, Real) and 50 < self.percentile <= 100):
            raise FusileError(f"`percentile` must be above 50 and at most 100, as 99.99 is, not {self.percentile!r}.")
        if self.percentile != 100 and not self.calibrates:
            raise FusileError(f"`percentile` is for the modes int8 and fp8. {self.mode} calibrates no ranges.")
        if self.group_size is not None and self.mode not in _GROUPED:
            raise FusileError(f"`group_size` is for the modes {list(_GROUPED)}, not for {self.mode}.")
        if self.group_size is not None and not (isinstance(self.group_size, int) and self.group_size >= _LEAST_GROUP):
            raise FusileError(f"`group_size` must be an integer of at least {_LEAST_GROUP}, not {self.group_size!r}.")
        for option, names in (("operators", self.operators), ("exclude", self.exclude)):
            if isinstance(names, str) or not isinstance(names, Collection) or any(type(x) is not str for x in names):
                raise FusileError(f"`{option}` is a list of names, not {names!r}.")
        if unknown := sorted(set(self.operators) - set(OPERATORS)):
            raise FusileError(f"Cannot quantize the operators {unknown}; choose from {list(OPERATORS)}.")

    @property
    def calibrates(self) -> bool:
        return self.mode in ("int8", "fp8")

    def layers(self, module: Module) -> list[Layer]:
        layers = list(all_layers(module))
        if unknown := sorted(set(self.exclude) - {layer.name for layer in layers}):
            first = [layer.name for layer in layers[:3]]
            raise FusileError(f"Cannot exclude {unknown}: there is no such layer. The first ones are {first}.")
        return [layer for layer in layers if layer.operator in self.operators and layer.name not in self.exclude]

    @property
    def learns(self) -> bool:
        """Whether samples make it more exact."""
        return self.mode not in _NARROW_FLOATS

    def replacements(self, family: Sequence[Layer], inputs: Inputs) -> dict[Layer, Replacement]:
        """Without the layers that the mode does not apply to."""
        if dtype := _NARROW_FLOATS.get(self.mode):
            products = (layer for layer in family if not layer.is_table and layer.core.dtype == FLOAT32)
            narrowed = {layer: schemes.narrow_floats(layer, self.mode, dtype) for layer in products}
            return {layer: each for layer, each in narrowed.items() if math.isfinite(each.weight_error)}
        if family[0].is_table:
            return {layer: schemes.int8_table(layer) for layer in family if layer.dims[0] >= _LEAST_ROWS}
        weights, moments = schemes.joined_weights(family), inputs.moments if inputs.are_finite else None
        scheme = self._scheme(family[0], weights, moments, inputs.range)
        return schemes.products(family, weights, scheme, moments)

    def _scheme(self, layer: Layer, weights: Array, moments: Moments | None, seen: Range) -> Scheme:
        """A recurrence keeps its state in floats, since errors would feed back and a step is too short to gain."""
        balances = moments and moments.are_finite and not (layer.is_convolution or layer.recurs) and len(weights) == 1
        if self.mode == "fp8":
            calibrated = moments is not None and not layer.recurs
            return Scheme(FP8, None, fixed_float8(*seen.ends) if calibrated else Storage(), is_static=calibrated)
        scant = moments is not None and moments.count < min(weights.shape[1] / _PLACES_PER_ROW, _AMPLE_ROWS)
        floats = self.mode.endswith("-weights") or layer.recurs
        floats |= self.mode == "int8" and scant and not layer.is_convolution
        format = Format.int8() if floats or not _saturates() else _SPILLING
        if self.mode == "int8" and moments and not floats:
            if layer.is_convolution:
                return Scheme(format, None, image_bytes(layer, seen), is_static=True)
            storage = balanced_bytes(weights[0], format, moments, seen.ends) if balances else fixed_bytes(*seen.ends)
            return Scheme(format, None, storage, is_static=True)
        if layer.is_convolution:
            return Scheme(format, None, Storage() if floats else Storage(dynamic_bytes))
        group = self._group(weights.shape[1])
        format = INT4 if group and self.mode.startswith("int4") else _SEVEN_BITS if format == _SPILLING else format
        block = 0 if floats else block_for(weights.shape[1], group)
        return Scheme(format, group, in_blocks(weights[0], format, group, block, moments if balances else None))

    def _group(self, depth: int) -> int | None:
        most = self.group_size or (_INT4_GROUP if self.mode.startswith("int4") else 0)
        sizes = (size for size in range(min(most, depth), _LEAST_GROUP - 1, -1) if depth % size == 0)
        return next((size for size in sizes if size % _LEAST_GROUP == 0 or self.mode != "int4-dynamic"), None)

    def widened(self, layer: Layer, format: str) -> Replacement | None:
        """The layer in the next wider format after `format`. None is float."""
        if format == "int4":
            plain = replace(self, mode=self.mode.replace("int4", "int8"), group_size=None)
            return plain.replacements([layer], Inputs(self.percentile))[layer]
        halves = schemes.half_weights(layer) if format in ("int8", "fp8") else None
        return halves if halves and math.isfinite(halves.weight_error) else None

    def applied(self, module: Module, replacements: copies.Replacements, watchers: copies.Watchers) -> Module:
        """A copy in which these layers are quantized."""
        if dtype := _NARROW_FLOATS.get(self.mode):
            return copies.narrowed(module, replacements, watchers, dtype, self.operators)
        return copies.quantized(module, replacements, watchers)


def _saturates() -> bool:
    return microkernels_for(host_isa(), UINT8, INT32)[0].saturates
