import numpy as np
import pytest

import fusile
from tests.oracle import node_model, parse_model

COUNT = 20000


def draw(target, kind, feeds, weights=None, **attributes):
    return fusile.compile(node_model(kind, feeds, weights, seed=1.0, **attributes), target).run(feeds)


def test_normal(target):
    [y] = draw(target, "RandomNormal", {}, shape=[COUNT], mean=3.0, scale=2.0)
    assert y.dtype == np.float32
    np.testing.assert_allclose([y.mean(), y.std(), np.mean(y > 5)], [3, 2, 0.159], rtol=0.04)


def test_uniform(target):
    [y] = draw(target, "RandomUniformLike", {"x": np.zeros(COUNT, np.int32)}, dtype=11, low=-1.0, high=3.0)
    assert y.dtype == np.float64
    np.testing.assert_allclose(np.quantile(y, [0, 0.25, 0.5, 1]), [-1, 0, 1, 3], atol=0.05)


def test_bernoulli(target):
    [y] = draw(target, "Bernoulli", {"p": np.tile(np.float32([0, 0.2, 1]), (COUNT, 1))})
    np.testing.assert_allclose(y.mean(0), [0, 0.2, 1], rtol=0.05)


def test_multinomial(target):
    [y] = draw(target, "Multinomial", {"logits": np.float32([[0, -np.inf, np.log(3)]])}, sample_size=COUNT)
    assert (y.dtype, y.shape) == (np.int32, (1, COUNT))
    np.testing.assert_allclose(np.bincount(y[0]) / COUNT, [0.25, 0, 0.75], rtol=0.05)


def test_dropout_in_training_keeps_the_mean(target):
    weights = {"ratio": np.float32(0.75), "training": np.True_}
    y, kept = draw(target, "Dropout", {"x": np.ones(COUNT, np.float32)}, weights, outputs=2)
    np.testing.assert_array_equal(y, kept * 4)
    assert y.mean() == pytest.approx(1, rel=0.05)


@pytest.mark.parametrize("seed", ["", ", seed = 0.5"])
def test_each_call_draws_anew_and_a_seed_fixes_the_stream(target, seed):
    model = parse_model(f"g () => (float[4] y) {{ r = RandomUniform<shape = [4]{seed}>()  y = Exp(r) }}")
    for source in (model, fusile.parse_onnx(model)):
        engines = [fusile.compile(source, target) for _ in range(2)]
        a, b, next_a, next_b = (engine.run()[0].tolist() for engine in engines * 2)
        assert a != next_a
        assert (a == b) == (next_a == next_b) == bool(seed)


def test_equal_nodes_are_not_merged(target):
    model = parse_model(
        "g (float[n] x) => (float[n] y) { a = RandomNormalLike(x)  b = RandomNormalLike(x)  y = Sub(a, b) }"
    )
    assert fusile.compile(model, target).run({"x": np.zeros(4, np.float32)})[0].any()


def test_a_new_variant_continues_the_stream(target):
    model = parse_model(
        "g (float[n] x, float[m] z) => (float[n] y) { r = RandomNormalLike<seed = 1.0>(x)  y = Add(r, z) }"
    )
    engine, x = fusile.compile(model, target), np.zeros(4, np.float32)
    first, second = (engine.run({"x": x, "z": z})[0].tolist() for z in (x, x[:1]))
    assert engine.variants == 2
    assert first != second
