"""Initializers that a call may feed."""

import pickle

import numpy as np
import onnx
import pytest

import fusile
from fusile import FusileError
from tests.oracle import assert_same, parse_model

X, WEIGHTS, SCALE = np.float32([[1, 2]]), np.float32([[1, 2], [3, 4]]), np.float32([2])
MODEL = parse_model(
    "g (float[n, 2] x, float[m] scale) => (float[n, 2] y) { h = MatMul(x, weights)  y = Mul(h, scale) }",
    weights={"weights": WEIGHTS, "scale": SCALE},
)


def assert_feeds_scale(engine):
    assert [name for name, _ in engine.inputs] == ["x", "scale"]
    for scale in (None, np.float32([5]), None, np.float32([3, -1])):
        feeds = {"x": X} if scale is None else {"x": X, "scale": scale}
        assert_same(engine.run(feeds), [X @ WEIGHTS * feeds.get("scale", SCALE)])


def test_a_call_that_leaves_one_out_gets_the_models_value(target):
    assert_feeds_scale(fusile.compile(MODEL, target, overridable=["scale"]))


def test_one_that_is_not_listed_as_an_input_keeps_its_shape():
    engine = fusile.compile(MODEL, overridable="weights")
    assert_same(engine.run({"x": X, "weights": WEIGHTS.T}), [X @ WEIGHTS.T * SCALE])
    with pytest.raises(FusileError, match=r"'weights' has shape \[2, 1\]"):
        engine.run({"x": X, "weights": WEIGHTS[:, :1]})


def test_the_others_are_constants():
    with pytest.raises(FusileError, match="unknown input 'scale'"):
        fusile.compile(MODEL, "ref", overridable=["weights"]).run({"x": X, "scale": SCALE})
    with pytest.raises(FusileError, match=r"no initializer called 'h'. It lists \['scale'\]"):
        fusile.compile(MODEL, "ref", overridable=["h"])


def test_the_defaults_are_saved(tmp_path):
    engine = fusile.compile(MODEL, overridable=["scale"])
    engine.save(path := tmp_path / "model.fusile")
    for twin in (fusile.load(path), fusile.compile(path, "ref"), pickle.loads(pickle.dumps(engine))):
        assert_feeds_scale(twin)


def test_the_cache_tells_the_choices_apart(tmp_path, monkeypatch, compilations):
    monkeypatch.setenv("FUSILE_CACHE_MB", "100")
    onnx.save(MODEL, path := tmp_path / "model.onnx")
    for _ in range(2):
        compilations.clear()
        assert_same(fusile.compile(path).run({"x": X}), [X @ WEIGHTS * SCALE])
        assert_feeds_scale(fusile.compile(path, overridable=["scale"]))
    assert not compilations


def test_a_donated_default_is_not_overwritten():
    model = parse_model("g () => (float[1] y) { y = Neg(scale) }", weights={"scale": SCALE})
    engine = fusile.compile(model, overridable=["scale"], donate=["scale"])
    assert [engine.run()[0].tolist() for _ in range(2)] == [[-2], [-2]]


def test_a_streams_state_may_start_from_its_default():
    text = "g (float[1] x) => (float[1] y, float[1] next) { next = Add(state, x)  y = Mul(next, scale) }"
    model = parse_model(text, weights={"state": np.float32([10]), "scale": SCALE})
    stream = fusile.compile(model, overridable=["state", "scale"]).stream({"next": "state"})
    for _ in range(2):
        assert [stream.run({"x": np.float32([1])})[0].item() for _ in range(3)] == [22, 24, 26]
        stream.reset()
