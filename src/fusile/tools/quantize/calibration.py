"""What the layers' inputs look like on the calibration data."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from math import prod

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fusile.ir.dims import typical
from fusile.ir.dtypes import FLOAT32, Array
from fusile.ir.module import Instruction, Module
from fusile.ops.window import Convolution
from fusile.tools.quantize.copies import watched
from fusile.tools.quantize.layers import Layer
from fusile.tools.quantize.runner import Runner
from fusile.tools.quantize.samples import Sample
from fusile.tools.quantize.statistics import Inputs

_MOST_WINDOWS = 2048  # of one call. Neighbours tell little that is new


def calibrate(
    module: Module, families: Sequence[Sequence[Layer]], samples: Sequence[Sample], percentile: float, runner: Runner
) -> list[Inputs]:
    """For each family. That of a table sees nothing."""
    found, rng = [Inputs(percentile) for _ in families], np.random.default_rng(0)
    readers = defaultdict[Instruction, dict[Inputs, Layer]](dict)
    for family, inputs in zip(families, found, strict=True):
        for layer in (layer for layer in family if not layer.is_table):
            readers[layer.input][inputs] = layer

    def record(at: Instruction, x: Array) -> None:
        for inputs, layer in readers[at].items():
            inputs.add(x.astype(FLOAT32, copy=False), partial(_rows, layer, rng), 1 if layer.is_convolution else None)

    if readers and samples:
        run = runner.compile(watched(module, {at: partial(record, at) for at in readers}), "calibrating")
        for sample in runner.track(samples, "calibrating"):
            run(sample)
    return found


def _rows(layer: Layer, rng: np.random.Generator, x: Array) -> Array:
    """What meets the layer's matrices, as [stack, rows, depth]."""
    if isinstance(op := layer.core.op, Convolution):
        windows = _some_windows(op, layer.dims[2:], x, rng)
        return windows.reshape(len(windows), op.groups, -1).swapaxes(0, 1)
    stack = layer.dims[0] if len(layer.dims) == 3 else 1
    if stack > 1:
        x = np.moveaxis(np.broadcast_to(x, (*x.shape[:-3], stack, *x.shape[-2:])), -3, 0)
    return x.reshape(stack, -1, x.shape[-1])


def _some_windows(op: Convolution, window: Sequence[int], x: Array, rng: np.random.Generator) -> Array:
    """As [windows, channels, *window]. Padding that depends on the input's size need not be exact."""
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(window, op.dilations, strict=True)]
    pads = [max(typical(pad), 0) for pad in op.pads]
    axes = zip(pads, pads[len(spans) :], spans, x.shape[2:], strict=False)
    widths = [(before, max(after, span - size - before)) for before, after, span, size in axes]
    pixels = np.pad(np.moveaxis(x, 1, -1), [(0, 0), *widths, (0, 0)])
    steps = (slice(None, None, step) for step in (1, *op.strides, 1, *op.dilations))
    windows = sliding_window_view(pixels, spans, tuple(range(1, x.ndim - 1)))[*steps]
    count = prod(places := windows.shape[: x.ndim - 1])
    return np.asarray(windows[np.unravel_index(rng.choice(count, min(count, _MOST_WINDOWS), replace=False), places)])
