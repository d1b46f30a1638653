import math

import numpy as np
import pytest

import fusile
from tests.programs import program

EXACT = {
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


def on_cpu(name, x):
    return fusile.compile(program(f"main(x: f32[n]):\n return {name}(x)")).run({"x": np.float32(x)})[0]


@pytest.mark.parametrize("name", EXACT)
def test_relative_error_over_all_floats(name, rng):
    anywhere = rng.integers(0, 2**32, 60_000, np.uint32).view(np.float32)
    x = np.concatenate(
        [anywhere, np.linspace(-100, 100, 40_001, dtype=np.float32), rng.standard_normal(40_000, np.float32)]
    )
    with np.errstate(all="ignore"):
        expected = EXACT[name](x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(on_cpu(name, x), expected, rtol=5e-7, atol=2e-38)


@pytest.mark.parametrize("name", ["tanh", "erf"])
def test_saturation_is_exact(name):
    assert on_cpu(name, [-np.inf, -1e30, -10, 10, 1e30, np.inf]).tolist() == [-1, -1, -1, 1, 1, 1]


def test_the_ends_of_exp():
    assert on_cpu("exp", [-np.inf, -1e9, 0, 89, np.inf]).tolist() == [0, 0, 1, np.inf, np.inf]
    assert np.isfinite(on_cpu("exp", [88.72]))
