"""A depthwise convolution with its neighbours in one kernel, against ONNX Runtime."""

from dataclasses import replace

import numpy as np
import pytest

from fusile.targets.cpu.passes import fuse_depthwise
from tests.oracle import assert_same, parse_model, run_onnxruntime
from tests.programs import WIDTHS, compile_for, launched

BLOCK = """g (float[{dims}] x) => ({outputs}) {{
    a = Conv<strides=[{first_stride}, 1], pads=[{first_pad}, {first_pad}, {first_pad}, {first_pad}]>(x, w0, b0)
    e = Relu(a)
    d = Conv<group={wide}, strides={strides}, dilations={dilations}, pads={pads}>(e, w1, b1) f = Tanh(d)
    p = Conv(f, w2) y = {ending}
}}"""
PLAIN = {"first_stride": 1, "first_pad": 0, "strides": [1, 1], "dilations": [1, 1], "pads": [1, 1, 1, 1]}


def block(rng, dims, wide, first=1, window=(3, 3), outputs="y", ending="Add(p, x)", **geometry):
    shapes = {"w0": (wide, 5, first, first), "b0": wide, "w1": (wide, 1, *window), "b1": wide, "w2": (5, wide, 1, 1)}
    weights = {name: rng.standard_normal(shape, np.float32) / 3 for name, shape in shapes.items()}
    return parse_model(
        BLOCK.format(**PLAIN | geometry, dims=dims, wide=wide, outputs=outputs, ending=ending), weights=weights
    )


def kernels_after_check(model, *shapes, isa=WIDTHS["8 lanes"], threads=2):
    engine = compile_for(model, replace(isa, second_cache=32 << 10), threads)
    for shape in shapes:
        feeds = {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
        assert_same(engine.run(feeds), run_onnxruntime(model, feeds), floor=3)
    assert engine.variants == 1
    return [name for name in launched(engine, feeds) if name not in ("layout", "contiguous")]


@pytest.mark.parametrize("seed", range(15))
def test_any_window_at_any_size(seed, monkeypatch):
    for threshold, value in {"_LINES_PER_HALO": 1, "_LEAST_BYTES": 0, "_LEAST_WIDTH": 0}.items():
        monkeypatch.setattr(fuse_depthwise, threshold, value)
    rng, first = np.random.default_rng(seed), (1, 3)[seed % 2]
    geometry = {name: rng.integers(1, 4, 2).tolist() for name in ("strides", "dilations")}
    geometry |= {"pads": rng.integers(0, 4, 4).tolist(), "first_pad": first // 2, "first_stride": 1 + seed % 2}
    wide, window = int(rng.choice([8, 19, 40])), rng.integers(1, 5, 2)
    model = block(rng, "n, 5, h, w", wide, first, window, ending="Relu(p)", **geometry)
    shapes = (1, 5, 19, 10), (2, 5, 61, 23), (3, 5, 30, 37)
    assert "banded_convolutions" in kernels_after_check(model, *shapes, isa=[*WIDTHS.values()][seed % 3])


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("side", "outputs", "expected"),
    [
        (50, "y", ["banded_convolutions"]),
        (50, "y, e", ["fused", "banded_convolutions"]),
        (50, "y, f", ["banded_convolutions", "fused"]),
        (10, "y", ["fused"] * 3),
    ],
)
def test_only_large_images_that_nothing_else_reads_are_left_unstored(side, outputs, expected, threads, rng):
    model = block(rng, f"1, 5, {side}, {side}", 24, outputs=outputs)
    assert kernels_after_check(model, (1, 5, side, side), threads=threads) == expected
