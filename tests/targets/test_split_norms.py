"""Norms of images whose channels come last."""

import numpy as np
import pytest

from fusile.tools.perf import trace_kernels
from tests.oracle import assert_same, parse_model
from tests.programs import compile_for

EXPORTED = """g (float[n, {pixels}, 12] x, float[12] gain) => (float[] y)
<int64[3] grouping = {{0, {groups}, -1}}, int64[1] groups = {{{groups}}}, int64[{rank}] spread = {{12{ones}}}> {{
    images = Transpose<perm = {order}>(x)
    ones = ConstantOfShape<value = float[1] {{1}}>(groups)
    zeros = ConstantOfShape(groups)
    grouped = Reshape(images, grouping)
    normed = InstanceNormalization(grouped, ones, zeros)
    dims = Shape(images)
    back = Reshape(normed, dims)
    gains = Reshape(gain, spread)
    scaled = Mul(back, gains)
    y = Transpose<perm = {inverse}>(scaled)
}}"""
OPERATOR = """g (float[n, {pixels}, 12] x, float[12] gain) => (float[] y) <int64[1] channels = {{12}}> {{
    images = Transpose<perm = {order}>(x)
    zeros = ConstantOfShape(channels)
    scaled = GroupNormalization<num_groups = {groups}>(images, gain, zeros)
    y = Transpose<perm = {inverse}>(scaled)
}}"""


def normed(x, groups):
    grouped = x.astype(np.float64).reshape(len(x), np.prod(x.shape[1:-1]), groups, 12 // groups)
    centred = grouped - grouped.mean((1, 3), keepdims=True)
    return (centred / np.sqrt((centred**2).mean((1, 3), keepdims=True) + 1e-5)).reshape(x.shape)


@pytest.mark.parametrize(
    ("text", "pixels", "sizes", "groups"),
    [
        (EXPORTED, "h, w", (7, 33), 4),
        (EXPORTED, "30, 70", (30, 70), 1),
        (EXPORTED, "t", (41,), 6),
        (OPERATOR, "3, 9", (3, 9), 4),
        (OPERATOR, "h, 5, w", (3, 5, 9), 3),
        (OPERATOR, "4096", (4096,), 12),
    ],
    ids=lambda value: "" if "\n" in str(value) else None,
)
def test_groups_are_normed_where_they_lie(rng, text, pixels, sizes, groups):
    rank = len(sizes) + 1
    orders = {"order": [0, rank, *range(1, rank)], "inverse": [0, *range(2, rank + 1), 1]}
    engine = compile_for(
        parse_model(text.format(pixels=pixels, groups=groups, rank=rank, ones=", 1" * len(sizes), **orders))
    )
    gain = rng.standard_normal(12, np.float32)
    for batch, offset, tolerance in [(2, 0, 1e-5), (1, 1000, 1e-3)]:  # squares of the latter would cancel
        x = rng.standard_normal((batch, *sizes, 12), np.float32) + np.float32(offset) + gain
        assert_same(engine.run({"x": x, "gain": gain}), [np.float32(normed(x, groups) * gain)], tolerance)
    traced = trace_kernels(engine, {"x": x, "gain": gain}, None, runs=1)
    assert sum(kernel.bytes_moved >= x.nbytes for kernel in traced.kernels.values()) == 2  # statistics, and the rest
