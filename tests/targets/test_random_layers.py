"""Layers of random fixed sizes with constant weights, which take the inlined, single-row and Winograd paths."""

import numpy as np
import pytest

from fusile import Program, Shape, make_op
from tests.oracle import assert_same
from tests.programs import WIDTHS, compile_for, random_feeds

SIZES = (1, 2, 5, 6, 7, 8, 12, 15, 16, 17, 24, 33, 64, 97, 130)


def random_layers(seed):
    rng, built = np.random.default_rng(seed), Program()
    main = built.main

    def size(limit=200):
        return int(rng.choice([each for each in SIZES if each <= limit]))

    def apply(name, *inputs, **attributes):
        return main.add_instruction(make_op(name, **attributes), *inputs)

    def weights(*dims):
        return main.add_literal(rng.standard_normal(dims, np.float32) / np.float32(np.prod(dims[1:]) ** 0.5))

    channels, filters, window = size(), size(), int(rng.choice([1, 3, 3]))
    x = main.add_parameter("x", Shape("float32", [size(2), channels, size(17), size(24)]))
    pads, stride = [window // 2] * 4, int(rng.choice([1, 1, 2]))
    x = apply(
        "relu", apply("convolution", x, weights(filters, channels, window, window), pads=pads, strides=[stride] * 2)
    )
    inner = apply("convolution", x, weights(filters, 1, 3, 3), pads=[1] * 4, groups=filters)
    x = apply("add", apply("convolution", inner, weights(filters, filters, window, window), pads=pads), x)
    tokens = apply("transpose", apply("reshape", x, dims=[x.dims[0], filters, -1]), order=[0, 2, 1])
    depth = size()
    q, k = (apply("matmul", tokens, weights(filters, depth)) for _ in range(2))
    scores = apply("tanh", apply("matmul", q, apply("transpose", k, order=[0, 2, 1])))
    mixed = apply("matmul", apply("softmax", scores), tokens)
    main.add_return([mixed, apply("matmul", apply("reduce_max", mixed, axes=[1]), weights(filters, size()))])
    return built


@pytest.mark.parametrize("seed", range(12))
def test_random_layers(seed):
    source = random_layers(seed)
    feeds, engine = random_feeds(source, seed), compile_for(source, list(WIDTHS.values())[seed % 3])
    assert_same(engine.run(feeds), source.evaluate(feeds), 1e-3)
    assert engine.host_steps == []
