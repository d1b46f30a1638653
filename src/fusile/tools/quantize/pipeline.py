"""From a float program to a quantized one: calibrate, round, measure, and keep layers in float."""

from collections.abc import Collection, Iterable

from fusile.ir.module import Module
from fusile.ir.program import Program
from fusile.tools.quantize.calibration import calibrate
from fusile.tools.quantize.copies import tapped
from fusile.tools.quantize.layers import Layer
from fusile.tools.quantize.measuring import Judge, fewest_to_keep, layer_errors, sensitivities
from fusile.tools.quantize.recipe import Recipe
from fusile.tools.quantize.report import LayerReport, Report, count_nested_products, stored_bytes
from fusile.tools.quantize.runner import Runner
from fusile.tools.quantize.samples import Samples


class QuantizedProgram(Program):
    """A program like any other, with the report on how it came to be."""

    def __init__(self, main: Module, report: Report) -> None:
        super().__init__(main)
        self.report = report


def quantize_layers(
    original: Program, recipe: Recipe, samples: Samples, max_error: float | None, runner: Runner
) -> QuantizedProgram:
    module, layers = original.main, recipe.layers(original.main)
    seen = calibrate(module, layers, samples.calibration, recipe.percentile, runner) if recipe.calibrates else {}
    candidates = ((layer, recipe.replacement(layer, seen)) for layer in runner.track(layers, "rounding the weights"))
    replacements = {layer: replacement for layer, replacement in candidates if replacement}

    def keeping(kept: Collection[Layer], taps: Iterable[Layer] = ()) -> Module:
        if max_error is not None and len(kept) == len(replacements):
            return tapped(module, taps)[0]  # not even attention is narrowed, so any bound is met
        return recipe.applied(module, {layer: each for layer, each in replacements.items() if layer not in kept}, taps)

    kept: Collection[Layer] = ()
    errors: dict[str, float] = {}
    own = accumulated = sensitivity = dict[Layer, float]()
    if samples.for_measuring:
        judge = Judge(module, samples.for_measuring, runner)
        found = judge.errors(keeping(()), "measuring the outputs")
        if max_error is not None and max(found) > max_error:
            sensitivity = sensitivities(module, replacements, samples.for_fitting, runner)
            kept, found = fewest_to_keep(
                sorted(sensitivity, key=sensitivity.__getitem__, reverse=True),
                lambda kept: judge.errors(keeping(kept), f"trying {len(kept)} layers in float"),
                max_error,
            )
        errors = {name: error for (name, _), error in zip(original.outputs, found, strict=True)}
        probe = keeping(kept, taps=replacements)
        own, accumulated = layer_errors(module, replacements, probe, samples.for_measuring, runner)

    main = keeping(kept)
    rows = [
        LayerReport(
            layer.name,
            layer.operator,
            "float" if layer in kept else replacement.format,
            replacement.weight_error,
            own.get(layer),
            accumulated.get(layer),
            sensitivity.get(layer),
        )
        for layer, replacement in replacements.items()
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
