"""From a float program to a quantized one: calibrate, round, measure, and widen layers."""

from functools import partial

from fusile.errors import FusileError
from fusile.ir.module import Module
from fusile.ir.program import Program
from fusile.tools.quantize.calibration import calibrate
from fusile.tools.quantize.copies import Replacements, Watchers, watched
from fusile.tools.quantize.fallback import least_widened
from fusile.tools.quantize.layers import Layer, families
from fusile.tools.quantize.measuring import Judge, layer_errors, sensitivities
from fusile.tools.quantize.recipe import Recipe
from fusile.tools.quantize.report import LayerReport, Report, count_nested_products, stored_bytes
from fusile.tools.quantize.runner import Runner
from fusile.tools.quantize.samples import Samples
from fusile.tools.quantize.schemes import Replacement


class QuantizedProgram(Program):
    """A program like any other, with the report on how it came to be."""

    def __init__(self, main: Module, report: Report) -> None:
        super().__init__(main)
        self.report = report


def quantize_layers(
    original: Program, recipe: Recipe, samples: Samples, max_error: float | None, runner: Runner
) -> QuantizedProgram:
    module = original.main
    chosen = narrowest = _replacements(module, recipe, samples, runner)

    def applied(replacements: Replacements, watchers: Watchers) -> Module:
        if max_error is not None and not replacements:
            return watched(module, watchers)  # not even attention is narrowed, so any bound is met
        return recipe.applied(module, replacements, watchers)

    errors: dict[str, float] = {}
    own = accumulated = sensitivity = dict[Layer, float]()
    if samples.for_measuring:
        judge = Judge(module, samples.for_measuring, runner)
        found = judge.errors(applied(chosen, {}), "measuring the outputs")
        if max_error is not None and max(found) > max_error:
            sensitivity = sensitivities(module, narrowest, samples.for_fitting, runner)
            chosen, found = least_widened(
                recipe,
                narrowest,
                sensitivity,
                lambda x: judge.errors(applied(x, {}), "trying wider formats"),
                max_error,
            )
        errors = {name: error for (name, _), error in zip(original.outputs, found, strict=True)}
        shown = {**narrowest, **chosen}
        own, accumulated = layer_errors(module, shown, partial(applied, chosen), samples.for_measuring, runner)

    main = applied(chosen, {})
    rows = [
        LayerReport(
            layer.name,
            layer.operator,
            replacement.format if layer in chosen else "float",
            replacement.weight_error,
            own.get(layer),
            accumulated.get(layer),
            sensitivity.get(layer),
        )
        for layer, replacement in {**narrowest, **chosen}.items()
    ]
    report = Report(
        recipe.mode,
        rows,
        errors,
        samples=len(samples.for_measuring),
        held_out=bool(samples.held_out),
        float_bytes=stored_bytes(module),
        bytes=stored_bytes(main),
        nested_products=count_nested_products(module),
    )
    program = QuantizedProgram(main, report)
    program.output_names = original.output_names
    return program


def _replacements(module: Module, recipe: Recipe, samples: Samples, runner: Runner) -> Replacements:
    """In the order of the layers."""
    layers, found = recipe.layers(module), dict[Layer, Replacement]()
    waiting = families(layers)
    seen = calibrate(module, waiting, samples.calibration if recipe.learns else [], recipe.percentile, runner)
    for family in runner.track(waiting, "rounding the weights"):
        inputs, first = seen.pop(0), family[0]  # its moments are large, and can go now
        if recipe.calibrates and not first.is_table:
            if not inputs.are_finite:
                raise FusileError(
                    f"On the calibration data, the input of the layer {first.name!r} holds NaN or infinity."
                )
            if not inputs.moments and first.core.module is module:
                raise FusileError(f"On the calibration data, the input of the layer {first.name!r} is always empty.")
        found |= recipe.replacements(family, inputs)
    return {layer: found[layer] for layer in layers if layer in found}
