"""Time single layers under other values of the CPU target's thresholds, or under each of their plans.

    python sweep.py thresholds [NAME ...]
    python sweep.py plans [LAYER ...]

A figure is a time over that of the code as it stands, so less than 1 is a gain. `tune=True` finds the best plan.
"""

import argparse
import importlib
import os
from fnmatch import fnmatch
from math import prod
from statistics import geometric_mean
from unittest import mock

import numpy as np
import onnx.parser

import fusile
from fusile.targets.cpu.kernels.writing import write_kernel
from fusile.targets.cpu.microkernels.routines import strip_routine
from fusile.targets.cpu.planning import plans
from fusile.tools.perf import trace_kernels

os.environ["FUSILE_CACHE_MB"] = "0"  # which knows nothing of changed thresholds

TIMED = "matmul", "convolution", "convolutions", "attention"
OTHER_LAYERS = np.zeros(64 << 20, np.uint8)  # to drive the weights out of cache, as a whole model does


def product(rows, depth, columns):
    return {"x": (rows, depth)}, {"w": (depth, columns)}, "a = Relu(x) y = MatMul(a, w)"


def convolution(channels, filters, image, window, stride=1, dilation=1, groups=1):
    rank, pads = len(image), [dilation * (window // 2)] * 2 * len(image)
    geometry = f"strides={[stride] * rank}, dilations={[dilation] * rank}, pads={pads}, group={groups}"
    weights = {"w": (filters, channels // groups, *[window] * rank)}
    return {"x": (1, channels, *image)}, weights, f"a = Relu(x) y = Conv<{geometry}>(a, w)"


def attention(heads, tokens, depth, softmax="Softmax"):
    """With any other step than a softmax, it runs in strips."""
    body = f"t = Transpose<perm=[0, 2, 1]>(k) s = MatMul(q, t) p = {softmax}(s) y = MatMul(p, v)"
    return dict.fromkeys("qkv", (heads, tokens, depth)), {}, body


def inverted_residual(channels, side):
    wide = 6 * channels
    weights = {"u": (wide, channels, 1, 1), "v": (wide, 1, 3, 3), "w": (channels, wide, 1, 1)}
    body = f"a = Conv(x, u) b = Relu(a) c = Conv<group={wide}, pads=[1, 1, 1, 1]>(b, v) d = Relu(c) y = Conv(d, w)"
    return {"x": (1, channels, side, side)}, weights, body


LAYERS = {
    "product 012": product(12, 1024, 1024),
    "product 032": product(32, 384, 1536),
    "product 128": product(128, 3072, 768),
    "product 200": product(200, 768, 2304),
    "product 1500": product(1500, 384, 1152),
    "product 10000": product(10_000, 128, 64),
    "pointwise 24": convolution(24, 144, (56, 56), 1),
    "pointwise 96": convolution(576, 96, (14, 14), 1),
    "pointwise 256": convolution(256, 64, (56, 56), 1),
    "pointwise 512": convolution(512, 2048, (7, 7), 1),
    "strided 3": convolution(3, 32, (224, 224), 3, stride=2),
    "strided 128": convolution(128, 128, (56, 56), 3, stride=2),
    "window 16": convolution(16, 16, (160, 160), 3),
    "window 32": convolution(32, 32, (112, 112), 3),
    "window 64": convolution(64, 64, (56, 56), 3),
    "window 128": convolution(128, 128, (28, 28), 3),
    "window 256": convolution(256, 256, (14, 14), 3),
    "window 512": convolution(512, 512, (7, 7), 3),
    "window grouped": convolution(512, 512, (28, 28), 3, groups=32),
    "window dilated": convolution(128, 128, (33, 33), 3, dilation=6),
    "window line 32": convolution(32, 32, (16_000,), 7, dilation=3),
    "window line 128": convolution(128, 128, (2000,), 3),
    "window volume": convolution(16, 16, (16, 32, 32), 3),
    "attention 64": attention(48, 64, 32),
    "attention 200": attention(12, 200, 64),
    "attention 400": attention(4, 400, 64),
    "attention 1500": attention(1, 1500, 64),
    "rows 200": attention(12, 200, 64, "LogSoftmax"),
    "rows 1500": attention(1, 1500, 64, "LogSoftmax"),
    "depthwise 28": inverted_residual(32, 28),
    "depthwise 56": inverted_residual(24, 56),
    "depthwise 160": inverted_residual(16, 160),
}

THRESHOLDS = {  # within fusile.targets.cpu: the other values, and the layers that they bear on
    "microkernels.routines._SHALLOW": ([96, 768], "[pw]*"),
    "microkernels.routines._PREFETCHED": ([0.125, 0.75], "[pw]*"),
    "planning.plans._MOST_ROWS": ([96, 192, 768], "[ps]*"),
    "planning.plans._BLOCK_PANELS": ([2, 12], "p*"),
    "planning.plans._PIECE_SHARE": ([0.75, 3], "[ps]*"),
    "planning.plans._ROWS_SHARE": ([0.3, 0.8], "[ps]*"),
    "planning.plans._WINOGRAD_SHARE": ([0.1, 0.25, 0.75], "window*"),
    "planning.plans._WINOGRAD_LEAST_ROWS": ([16, 60], "window*"),
    "planning.plans._CROSSED_PANELS": ([2, 8], "[ps]*"),
    "planning.plans._CROSSED_DEPTH": ([192, 768], "[ps]*"),
    "planning.costs._BALANCE": ([5, 20, 1000], "[ps]*"),
    "planning.costs._FETCH": ([8, 32], "window*"),
    "planning.costs._TRANSFORM": ([12, 48], "window*"),
    "passes.pack_weights._DIRECT_ROWS": ([32, 2000], "rows*"),
    "kernels.attention._MOST_ROWS": ([48, 432], "rows*"),
    "kernels.attention._SCORES_SHARE": ([0.25, 0.75], "rows*"),
    "kernels.online_attention._KEYS": ([48, 192], "attention*"),
    "kernels.online_attention._MOST_QUERIES": ([64, 1024], "attention*"),
    "passes.fuse_depthwise._LEAST_BYTES": ([128 << 10, 1 << 30], "depthwise*"),
    "passes.fuse_depthwise._LINES_PER_HALO": ([6, 24], "depthwise*"),
}


def compiled(layer, options):
    """An engine, its inputs, and whether its weights outweigh those."""
    rng, (inputs, weights, body) = np.random.default_rng(0), LAYERS[layer]
    declared = ", ".join(f"float{list(dims)} {name}" for name, dims in inputs.items())
    graph = f"g ({declared}) => (z) {{ {body} z = ReduceMax(y) }}"  # so that y lies in the arena, as in a whole model
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}')
    for name, dims in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(dims, np.float32), name))
    write_kernel.cache_clear()
    strip_routine.cache_clear()
    engine = fusile.compile(model, threads=options.threads, precision=options.precision)
    feeds = {name: rng.standard_normal(dims, np.float32) for name, dims in inputs.items()}
    engine.run(feeds)
    return engine, feeds, sum(map(prod, weights.values())) > sum(map(prod, inputs.values()))


def milliseconds(contenders, rounds):
    """The least time of each one's products, without the kernels around them."""
    samples = [[] for _ in contenders]
    for _ in range(rounds):
        for (engine, feeds, heavy), taken in zip(contenders, samples, strict=True):
            if heavy:
                OTHER_LAYERS[::64] += 1
            kernels = trace_kernels(engine, feeds, None, runs=1).kernels.values()
            taken.append(sum(each.milliseconds for each in kernels if each.kernel.operators[0].endswith(TIMED)))
    return np.min(samples, axis=1)


def sweep_threshold(name, options):
    (values, pattern), (module, _, attribute) = THRESHOLDS[name], name.rpartition(".")
    module, rows = importlib.import_module(f"fusile.targets.cpu.{module}"), []
    print(f"{f'{name} = {getattr(module, attribute)}':48}", *(f"{value:6}" for value in values))
    for layer in (layer for layer in LAYERS if fnmatch(layer, pattern)):
        contenders = [compiled(layer, options)]
        for value in values:
            with mock.patch.object(module, attribute, value):
                contenders.append(compiled(layer, options))
        standing, *others = milliseconds(contenders, options.rounds)
        rows.append(others / standing)
        print(f"  {layer:32}{standing:11.3f} ms", *(f"{ratio:6.2f}" for ratio in rows[-1]), flush=True)
    print(f"  {'geometric mean':46}", *(f"{geometric_mean(column):6.2f}" for column in np.transpose(rows)))


def sweep_plans(layer, options):
    """Returns the best plan's figure."""
    offered = []
    with mock.patch.object(plans, "likeliest", lambda at, each: offered.extend(each) or each[0]):
        contenders = [compiled(layer, options)]
    for plan in offered[1:]:
        with mock.patch.object(plans, "likeliest", lambda at, each, plan=plan: plan):
            contenders.append(compiled(layer, options))
    times = milliseconds(contenders, options.rounds)
    print(f"{layer}: {times[0]:.3f} ms")
    for plan, time in zip(offered, times, strict=True):
        print(f"  {time / times[0]:5.2f}", *plan.attributes.values(), plan.panels, flush=True)
    return min(times) / times[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["thresholds", "plans"])
    parser.add_argument("names", nargs="*", default=["*"], help="parts of names, with wildcards")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--precision")
    options = parser.parse_args()

    def chosen(names):
        return [name for name in names if any(fnmatch(name, f"*{part}*") for part in options.names)]

    if options.what == "thresholds":
        for name in chosen(THRESHOLDS):
            sweep_threshold(name, options)
    else:
        best = [sweep_plans(layer, options) for layer in chosen(LAYERS) if LAYERS[layer][1]]
        print(f"geometric mean of the best plans: {geometric_mean(best):.2f}")


if __name__ == "__main__":
    main()
