"""RNN, GRU and LSTM."""

import numpy as np
import pytest

import fusile
from tests.oracle import assert_compiled_once, assert_same, node_model, run_onnxruntime

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
FEATURES, WIDTH = 5, 6


class Layer:
    """A layer with all of its inputs, or with the required ones alone."""

    def __init__(self, rng, kind, full=True, **attributes):
        self.rng, self.kind, self.full, self.attributes = rng, kind, full, attributes
        self.directions = 1 + (attributes.get("direction") == "bidirectional")
        units = GATES[kind] * WIDTH
        sizes = {"W": (units, FEATURES), "R": (units, WIDTH), "B": (2 * units,), "P": (3 * WIDTH,)}
        self.inputs = ["X", "W", "R", "B", "lengths", "h", "c", "P"][: (8 if kind == "LSTM" else 6) if full else 3]
        self.weights = {name: self.draw(self.directions, *sizes[name]) for name in sizes if name in self.inputs}

    def draw(self, *dims):
        return self.rng.standard_normal(dims, np.float32) / 2

    def feeds(self, steps, batch):
        feeds = {name: self.draw(self.directions, batch, WIDTH) for name in "hc"}
        feeds |= {"X": self.draw(steps, batch, FEATURES), "lengths": np.int32([steps, 1, 0, steps - 1][:batch])}
        return {name: feeds[name] for name in self.inputs if name in feeds}

    def model(self, feeds, **options):
        outputs = 3 if self.kind == "LSTM" else 2
        options = {"inputs": self.inputs, "outputs": outputs, "hidden_size": WIDTH, **self.attributes, **options}
        return node_model(self.kind, feeds, self.weights, **options)


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("RNN", {"direction": "bidirectional", "activations": ["Relu", "Softsign"], "clip": 0.7}),
        ("GRU", {"direction": "reverse", "clip": 0.7}),
        ("GRU", {"direction": "bidirectional", "linear_before_reset": 1}),
        (
            "GRU",
            {
                "activations": ["HardSigmoid", "ScaledTanh"],
                "activation_alpha": [0.3, 2.0],
                "activation_beta": [0.4, 0.5],
            },
        ),
        ("LSTM", {"direction": "bidirectional", "clip": 0.7}),
        ("LSTM", {"input_forget": 1, "activations": ["Sigmoid", "Elu", "LeakyRelu"], "activation_alpha": [0.5, 0.2]}),
    ],
)
def test_all_inputs_at_any_size(target, rng, kind, attributes):
    layer = Layer(rng, kind, **attributes)
    calls = [layer.feeds(steps, batch) for steps, batch in [(4, 4), (7, 2), (1, 1)]]
    assert_compiled_once(layer.model(calls[0]), target, *calls)


@pytest.mark.parametrize("kind", GATES)
def test_one_step_needs_no_scan(target, rng, kind):
    layer = Layer(rng, kind, full=False)
    feeds = layer.feeds(1, 3)
    model = layer.model(feeds, opset=7)
    assert "scan" not in [at.op.name for at in fusile.parse_onnx(model).main]
    assert_compiled_once(model, target, feeds)


def test_batch_first_layout(target, rng):
    layer = Layer(rng, "LSTM", direction="bidirectional")
    feeds = layer.feeds(4, 3)
    y, *states = run_onnxruntime(layer.model(feeds), feeds)
    swapped = {name: x.swapaxes(0, 1) if x.ndim == 3 else x for name, x in feeds.items()}
    results = fusile.compile(layer.model(swapped, layout=1), target).run(swapped)
    assert_same(results, [np.moveaxis(y, 2, 0), *(state.swapaxes(0, 1) for state in states)])


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 5e-3), (np.float64, 1e-5)])
def test_other_types(target, rng, dtype, tolerance):
    layer = Layer(rng, "GRU", full=False)
    feeds = layer.feeds(5, 2)
    expected = [y.astype(dtype) for y in run_onnxruntime(layer.model(feeds), feeds)]
    feeds, layer.weights = ({name: x.astype(dtype) for name, x in each.items()} for each in (feeds, layer.weights))
    assert_same(fusile.compile(layer.model(feeds), target).run(feeds), expected, tolerance)


def test_no_steps(target, rng):
    layer = Layer(rng, "RNN", full=False)
    results = fusile.compile(layer.model(layer.feeds(2, 2)), target).run(layer.feeds(0, 2))
    assert_same(results, [np.zeros((0, 1, 2, WIDTH), np.float32), np.zeros((1, 2, WIDTH), np.float32)])


def test_the_weights_are_constants_of_the_body(rng):
    layer = Layer(rng, "LSTM", full=False)
    model = layer.model(layer.feeds(2, 2))
    model.graph.node[0].output[0] = ""
    del model.graph.output[0]
    [scan] = [at.op for at in fusile.parse_onnx(model).main if at.op.name == "scan"]
    assert (len(scan.body.parameters), scan.stacked) == (3, 0)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"direction": "sideways"}, "direction must be"),
        ({"direction": "bidirectional"}, "axis 0 of its input W has size 1 instead of 2"),
        ({"activations": ["Sigmoid"]}, "needs 2 activation functions"),
        ({"activations": ["Sigmoid", "Cube"]}, "no activation function 'Cube'"),
    ],
)
def test_bad_attributes(rng, attributes, message):
    layer = Layer(rng, "GRU", full=False)
    with pytest.raises(fusile.FusileError, match=message):
        fusile.parse_onnx(layer.model(layer.feeds(2, 2), **attributes))


@pytest.mark.parametrize(("dtype", "per_column"), [(np.uint8, False), (np.int8, True)])
def test_lstm_with_quantized_weights(target, rng, dtype, per_column):
    layer = Layer(rng, "LSTM", direction="bidirectional")
    quantized, zero = dict(layer.weights), 0 if dtype == np.int8 else 100
    for name in "WR":
        scale = rng.uniform(0.005, 0.01, (2, 4 * WIDTH) if per_column else 2).astype("f")
        steps = rng.integers(-60, 60, layer.weights[name].shape)
        layer.weights[name] = steps.astype("f") * scale.reshape(2, -1, 1)
        quantized[name] = (steps + zero).astype(dtype).transpose(0, 2, 1)
        quantized |= {f"{name}_scale": scale, f"{name}_zero": np.full(scale.shape, zero, dtype)}
    feeds, inputs = layer.feeds(5, 2), [*layer.inputs, "W_scale", "W_zero", "R_scale", "R_zero"]
    options = {"inputs": inputs, "outputs": 3, "hidden_size": WIDTH, "domain": "com.microsoft", **layer.attributes}
    model = node_model("DynamicQuantizeLSTM", feeds, quantized, **options)
    results = fusile.compile(model, target).run(feeds)
    assert_same(results, run_onnxruntime(layer.model(feeds), feeds))
    assert_same(results, run_onnxruntime(model, feeds), tolerance=2e-2)
