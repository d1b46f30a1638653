"""Seeded graphs of views, chains, products and concats, through all of the GPU's passes and kernels."""

import os

import pytest

from tests.oracle import assert_same
from tests.passes.test_random_graphs import random_program
from tests.programs import compile_for_gpu, random_feeds
from tests.targets.test_random_layers import random_layers


@pytest.mark.parametrize("seed", sorted({*range(int(os.environ.get("FUZZ_ROUNDS", 40))), 147}))
def test_the_gpu_agrees_with_the_evaluator(seed):
    source = random_program(seed)
    engine = compile_for_gpu(source)
    for call in range(2):
        feeds = random_feeds(source, seed + call)
        assert_same(engine.run(feeds), source.evaluate(feeds), 1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_random_layers(seed):
    source = random_layers(seed)
    feeds = random_feeds(source, seed)
    assert_same(compile_for_gpu(source).run(feeds), source.evaluate(feeds), 1e-3)
