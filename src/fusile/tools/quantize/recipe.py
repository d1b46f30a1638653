"""The user's choice of mode and options, and what it does to a module."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real

from fusile.errors import FusileError
from fusile.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from fusile.ir.module import Module
from fusile.passes import merge_common_subexpressions
from fusile.tools.quantize import copies as variants
from fusile.tools.quantize import schemes
from fusile.tools.quantize.calibration import Statistics
from fusile.tools.quantize.layers import OPERATORS, Layer, all_layers
from fusile.tools.quantize.schemes import LEAST_GROUP, Replacement

MODES = ("int8", "int8-dynamic", "int8-weights", "int4-weights", "fp8", "fp16", "bf16")
_NARROW_FLOATS = {"fp16": FLOAT16, "bf16": BFLOAT16}
_INT4_GROUP = 32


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
        if self.group_size is not None and not self.mode.endswith("-weights"):
            raise FusileError(f"`group_size` is for the modes int8-weights and int4-weights, not for {self.mode}.")
        if self.group_size is not None and not (isinstance(self.group_size, int) and self.group_size >= LEAST_GROUP):
            raise FusileError(f"`group_size` must be an integer of at least {LEAST_GROUP}, not {self.group_size!r}.")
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

    def replacement(self, layer: Layer, seen: Mapping[Layer, Statistics]) -> Replacement | None:
        """None if the mode does not apply to the layer."""
        if dtype := _NARROW_FLOATS.get(self.mode):
            if layer.is_table or layer.core.dtype != FLOAT32:
                return None
            narrowed = schemes.narrow_floats(layer, self.mode, dtype)
            return narrowed if math.isfinite(narrowed.weight_error) else None
        if layer.is_table:
            return schemes.int8_table(layer)
        match self.mode:
            case "int8":
                return schemes.static_int8(layer, seen[layer])
            case "fp8":
                return schemes.static_float8(layer, seen[layer])
            case "int8-dynamic":
                return schemes.dynamic_int8(layer)
            case "int8-weights":
                return schemes.weights_only(layer, 8, self.group_size)
            case _:
                return schemes.weights_only(layer, 4, self.group_size or _INT4_GROUP)

    def applied(self, module: Module, replacements: variants.Replacements, taps: Iterable[Layer] = ()) -> Module:
        """A copy in which these layers are quantized. After its own results, it returns those of `taps`."""
        if dtype := _NARROW_FLOATS.get(self.mode):
            copy = variants.narrowed(module, replacements, taps, dtype, self.operators)
        else:
            copy = variants.quantized(module, replacements, taps)
        merge_common_subexpressions(copy)
        return copy
