"""The first opsets, which ONNX Runtime mostly refuses, and the dropped operators, which it runs."""

import numpy as np
import onnxruntime.capi._pybind_state as onnxruntime_state
import pytest

import fusile
from fusile.frontends.onnx import importer, reader  # noqa: F401 (loading `importer` registers the importers)
from fusile.frontends.onnx.registry import find_importer
from tests.oracle import assert_compiled_once, assert_same, node_model

X = np.random.default_rng(0).standard_normal((2, 3, 4, 3), np.float32)
CHANNELS = np.float32([0.5, 2, 3])
EACH = CHANNELS[:, None, None]
NORMAL = (X - X.mean((2, 3), keepdims=True)) / np.sqrt(X.var((2, 3), keepdims=True) + 1e-5)
ONE_STEP = [np.float32([[[number]]]) for number in (0.5, 3, 1)]


@pytest.mark.parametrize(
    ("kind", "opset", "feeds", "attributes", "expected"),
    [
        ("Relu", 1, [X], {"consumed_inputs": [1]}, np.maximum(X, 0)),
        ("Add", 1, [X, CHANNELS], {"broadcast": 1, "axis": 1, "consumed_inputs": [0, 0]}, X + EACH),
        ("Sub", 6, [X, CHANNELS], {"broadcast": 1}, X - CHANNELS),
        ("Mul", 6, [X, X[0, :, :, 0]], {"broadcast": 1, "axis": 1}, X * X[0, :, :, :1]),
        ("Div", 6, [X, np.float32([[2]])], {"broadcast": 1, "axis": 3}, X / 2),
        ("Pow", 6, [abs(X), CHANNELS], {"broadcast": 1, "axis": 1}, abs(X) ** EACH),
        ("Greater", 6, [X, X[:, 0, 0, 0]], {"broadcast": 1, "axis": 0}, X[:, :1, :1, :1] < X),
        ("Xor", 1, [X > 0, CHANNELS > 1], {"broadcast": 1, "axis": 1}, (X > 0) ^ (EACH > 1)),
        ("Gemm", 6, [X[0, 0], X[1, 1, :3], CHANNELS], {"broadcast": 1}, X[0, 0] @ X[1, 1, :3] + CHANNELS),
        ("PRelu", 6, [X, CHANNELS], {}, np.where(X < 0, X * EACH, X)),
        ("PRelu", 6, [X, EACH], {}, np.where(X < 0, X * EACH, X)),
        ("PRelu", 1, [X, CHANNELS[:1]], {}, np.where(X < 0, X / 2, X)),
        ("Selu", 1, [X], {}, 1.0507 * np.where(X < 0, 1.6732 * np.expm1(X), X)),
        ("Clip", 1, [X], {"min": -0.5, "max": 1.0}, X.clip(-0.5, 1)),
        ("Cast", 1, [X], {"to": "INT32"}, X.astype(np.int32)),
        ("Concat", 1, [X, -X], {}, np.concatenate([X, -X], 1)),
        ("Reshape", 1, [X], {"shape": [0, -1]}, X.reshape(2, -1)),
        ("Split", 1, [X, np.float32([3])], {"axis": 1}, X),
        ("Pad", 1, [X[0, 0]], {"paddings": [0, 1, 2, 0], "mode": "edge"}, np.pad(X[0, 0], [(0, 2), (1, 0)], "edge")),
        ("Tile", 1, [X, np.float32(2), np.float32(1)], {}, np.tile(X, (1, 2, 1, 1))),
        ("Tile", 1, [X, np.array([1, 2, 1, 3])], {}, np.tile(X, (1, 2, 1, 3))),
        ("Upsample", 1, [X], {"height_scale": 2.0, "width_scale": 3.0}, X.repeat(2, 2).repeat(3, 3)),
        ("Dropout", 6, [X], {"is_test": 1, "ratio": 0.3}, X),
        ("GlobalLpPool", 1, [X], {"p": 1.5}, (abs(X) ** 1.5).sum((2, 3), keepdims=True) ** (1 / 1.5)),
        ("LpPool", 1, [X], {"p": 1.0, "kernel_shape": [4, 1]}, abs(X).sum(2, keepdims=True)),
        ("InstanceNormalization", 1, [X, CHANNELS, 0 * CHANNELS], {"consumed_inputs": [0]}, NORMAL * EACH),
        ("BatchNormalization", 6, [X, *[CHANNELS] * 4], {"is_test": 1, "epsilon": 0.0}, (X - EACH) * EACH**0.5 + EACH),
        ("RNN", 1, ONE_STEP, {"output_sequence": 1, "hidden_size": 1}, np.tanh(np.float32([[[[1.5]]]]))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_early_forms(target, kind, opset, feeds, attributes, expected):
    feeds = {f"x{at}": np.asarray(data) for at, data in enumerate(feeds)}
    assert_same(fusile.compile(node_model(kind, feeds, opset=opset, **attributes), target).run(feeds), [expected])


@pytest.mark.parametrize(
    ("kind", "weights", "attributes"),
    [
        ("Affine", {}, {"alpha": 1.5, "beta": -0.25}),
        ("Affine", {}, {}),
        ("Scale", {}, {"scale": 0.3}),
        ("ScaledTanh", {}, {"alpha": 1.7, "beta": 0.6}),
        ("ParametricSoftplus", {}, {"alpha": 0.2, "beta": 50.0}),
        ("ThresholdedRelu", {}, {"alpha": 0.5}),
        ("ImageScaler", {}, {"scale": 0.5, "bias": [0.1, 0.2, 0.3]}),
        ("Crop", {}, {"border": [1, 2, 0, 1]}),
        ("Crop", {}, {"border": [0, 1, 0, 0], "scale": [3, 2]}),
        ("DynamicSlice", {"starts": [1, -2], "ends": [99, -1], "axes": [2, 1]}, {}),
        ("DynamicSlice", {"starts": np.int32([1]), "ends": np.int32([2])}, {}),
        ("MeanVarianceNormalization", {}, {}),
        ("MeanVarianceNormalization", {}, {"across_channels": 1}),
        ("MeanVarianceNormalization", {}, {"normalize_variance": 0}),
    ],
)
def test_dropped_operators(target, kind, weights, attributes):
    assert_compiled_once(node_model(kind, {"x": X}, weights, opset=7, **attributes), target, {"x": X})


def test_every_operator_of_onnxruntimes_default_domain_is_imported():
    kernels = [kernel for kernel in onnxruntime_state.get_all_opkernel_def() if not kernel.domain]
    versions = {(kernel.op_name, kernel.version_range[0]) for kernel in kernels}
    assert len(versions) > 100
    assert [each for each in versions if not (find_importer("", *each) or reader.has_standard_function(*each))] == []


@pytest.mark.parametrize(
    ("kind", "feeds", "attributes", "complaint"),
    [
        ("Add", [X, X[0]], {"broadcast": 1, "axis": 2}, "does not fit into .* from axis 2 on"),
        ("Cast", [X], {"to": "REAL"}, "'REAL' is not an ONNX element type"),
        ("Crop", [X], {"border": [1, 2]}, r"cannot crop by the border \[1, 2\]"),
        ("Crop", [X], {"border": [2, 0, 2, 0]}, "needs 4 elements on axis 3, which has 3"),
        ("ImageScaler", [X], {"bias": [1.0, 2.0]}, "2 biases for 3 channels"),
    ],
)
def test_misfits_are_named(kind, feeds, attributes, complaint):
    feeds = {f"x{at}": data for at, data in enumerate(feeds)}
    with pytest.raises(fusile.FusileError, match=complaint):
        fusile.compile(node_model(kind, feeds, opset=1, **attributes), "ref").run(feeds)
