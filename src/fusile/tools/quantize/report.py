"""What quantizing a model cost. An error is |y - y0| / |y0| against the float model, on the worst sample."""

from dataclasses import dataclass

from fusile.errors import printable
from fusile.ir.builtins import Literal
from fusile.ir.module import Module
from fusile.ops.control import nested
from fusile.ops.matmul import Contraction
from fusile.tools.quantize.rounding import UINT4


def stored_bytes(module: Module) -> int:
    """Of its constants. NumPy gives a uint4 a whole byte, but kernels do not."""
    constants = {at.op for at in nested(module) if isinstance(at.op, Literal)}
    return sum(each.data.nbytes // (2 if each.data.dtype == UINT4 else 1) for each in constants)


def count_nested_products(module: Module) -> int:
    return sum(isinstance(at.op, Contraction) for at in nested(module) if at.module is not module)


@dataclass(frozen=True)
class LayerReport:
    name: str
    operator: str
    format: str  # of its weights, or "float" if it was kept so to meet `max_error`
    weight_error: float
    error: float | None = None  # of its result, given the float model's input; None if no sample reaches it
    accumulated_error: float | None = None  # of its result within the quantized model
    sensitivity: float | None = None  # the outputs' error with this layer alone quantized, if layers had to be ranked


@dataclass(frozen=True)
class Report:
    mode: str
    layers: list[LayerReport]
    output_errors: dict[str, float]  # empty without samples
    samples: int  # on how many the outputs' errors were measured
    held_out: bool  # False if those were the calibration samples
    float_bytes: int  # of the constants
    bytes: int
    nested_products: int  # inside branches and loops

    def __str__(self) -> str:
        return "\n".join([*self._table(), *self._summary()])

    def _table(self) -> list[str]:
        if not self.layers:
            return []
        columns: dict[str, list[float | None]] = {
            "weights": [layer.weight_error for layer in self.layers],
            "own": [layer.error for layer in self.layers],
            "accumulated": [layer.accumulated_error for layer in self.layers],
            "sensitivity": [layer.sensitivity for layer in self.layers],
        }
        numbers = [
            [f"{heading:>11}", *(f"{'-':>11}" if error is None else f"{error:11.2e}" for error in errors)]
            for heading, errors in columns.items()
            if set(errors) != {None}
        ]
        words = [f"{layer.format:7} {layer.operator:12} {printable(layer.name)}" for layer in self.layers]
        rows = zip(*numbers, [f"{'format':7} {'operator':12} layer", *words], strict=True)
        return ["  ".join(row) for row in rows] + [""]

    def _summary(self) -> list[str]:
        quantized = sum(layer.format != "float" for layer in self.layers)
        lines = [
            f"layers   {quantized} of {len(self.layers)} quantized, in the mode {self.mode}",
            f"weights  {self.bytes:,} bytes, from {self.float_bytes:,}",
        ]
        if not self.output_errors:
            return [*lines, "error    not measured, for want of samples"]
        name, error = max(self.output_errors.items(), key=lambda pair: pair[1])
        samples = f"{self.samples} {'held-out' if self.held_out else 'calibration'} sample{'s' * (self.samples > 1)}"
        return [*lines, printable(f"error    {error:.2e} in the output {name!r}, at worst over {samples}")]
