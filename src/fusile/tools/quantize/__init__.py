"""Quantizing a model, and saying what that cost."""

from collections.abc import Collection, Sequence
from numbers import Real

from fusile.api import AnyModel, open_source
from fusile.errors import FusileError
from fusile.ir.guards import NeedsExample
from fusile.ir.inputs import TensorInfo
from fusile.ir.module import Module
from fusile.ir.program import Program
from fusile.ops.control import Control
from fusile.passes import run_passes, simplify
from fusile.passes.forget_buffers import forget_buffers
from fusile.runtime.narrowing import ShapeOptions, is_ranked, seen_in, with_shapes
from fusile.runtime.sources import Source
from fusile.targets import Options, find_target
from fusile.tools.quantize.images import Preparation
from fusile.tools.quantize.layers import OPERATORS
from fusile.tools.quantize.pipeline import QuantizedProgram, quantize_layers
from fusile.tools.quantize.recipe import Recipe
from fusile.tools.quantize.runner import running_on
from fusile.tools.quantize.samples import Data, Samples, checked_samples


def quantize(
    model: AnyModel,
    mode: str = "int8",
    *,
    calibration: Data | None = None,
    held_out: Data | None = None,
    max_error: float | None = None,
    percentile: float = 100,
    group_size: int | None = None,
    operators: Collection[str] = OPERATORS,
    exclude: Collection[str] = (),
    image_size: int | Sequence[int] | None = None,
    image_mean: float | Sequence[float] = 0,
    image_deviation: float | Sequence[float] = 1,
    shapes: ShapeOptions | None = None,
    outputs: Sequence[str] | None = None,
    target: str = "cpu",
    progress: bool = True,
) -> QuantizedProgram:
    """A new program with the model's layers quantized. Its `report` says what that cost.

    Args:
        model: What `compile` takes. It is left as it is.
        mode: "int8", "int8-dynamic", "int8-weights", "int4-dynamic", "int4-weights", "fp8", "fp16" or "bf16".
        calibration: Samples, each a dict of inputs; or files or folders of tensors or of images. "int8" and "fp8" need
            them for the ranges of their inputs, and the other integer modes round better with them.
        held_out: Samples on which to measure errors. Without them, those for calibration serve.
        max_error: The most sensitive layers get wider formats until |y - y0| / |y0| is within this, for each output
            on each held-out sample. Without `held_out`, a quarter of the calibration samples is held out.
        percentile: A range ends where this percentage of the values lies on its inner side. 100 is min-max.
        group_size: How many weights share a scale: by default 32 in the int4 modes, and a channel in "int8-weights".
        operators: Which of "convolution", "matmul" and "gather" to quantize.
        exclude: The names of layers to leave in float, as the report gives them.
        image_size: The side of a square, or a height and a width, that images are scaled and cropped to. By default it
            is the input's.
        image_mean, image_deviation: For all channels or for each. An input is (pixel / 255 - mean) / deviation.
        shapes, outputs: As for `compile`.
        target: Where the samples run. The program may then be compiled for any target.
        progress: Shows a bar, if standard error is a terminal.
    """
    recipe = Recipe(mode, percentile, group_size, operators, exclude)
    if recipe.calibrates and calibration is None:
        raise FusileError(f"The mode {mode} needs calibration data. int8-dynamic and int8-weights need none.")
    if max_error is not None and not (isinstance(max_error, Real) and max_error > 0):
        raise FusileError(f"`max_error` must be a positive number, such as 0.02 for 2%, not {max_error!r}.")
    with running_on(find_target(target, Options()), progress) as runner:
        source = open_source(model, outputs)
        inputs = with_shapes(source.inputs, shapes or {})
        images = Preparation(image_size, image_mean, image_deviation)
        samples = Samples(
            checked_samples("calibration", calibration, inputs, images),
            checked_samples("held-out", held_out, inputs, images),
        )
        if max_error is not None:
            samples = samples.with_some_held_out()
        return quantize_layers(_float_program(source, inputs, samples), recipe, samples, max_error, runner)


def _float_program(source: Source, inputs: Sequence[TensorInfo], samples: Samples) -> Program:
    """With batch norms folded, and weights as plain literals. A sample tells what the model does not declare."""
    example = list(samples.for_fitting[0].values()) if samples.for_fitting else None
    if example is not None:
        inputs = seen_in(inputs, example, split_names=not source.trusts_names)
    if unranked := [name for name, shape in inputs if not is_ranked(shape)]:
        raise FusileError(f"The model does not declare the shape of {unranked}; give it in `shapes`, or give samples.")
    try:
        program = source.build(inputs, {}, None)
    except NeedsExample:
        if example is None:
            raise
        program = source.build(inputs, {}, example)
    _simplify(program.main)
    return program


def _simplify(module: Module) -> Module:
    run_passes(module, [forget_buffers, simplify])
    for at in module:
        if isinstance(at.op, Control):
            module.substitute(at, at.reading(*at.inputs, op=at.op.with_bodies(lambda body: _simplify(body.copy()))))
    return module
