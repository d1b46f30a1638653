"""The quantized operators of `com.microsoft`, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import fusile
from fusile import FusileError
from tests.oracle import assert_agrees, node_model, run_onnxruntime

RNG = np.random.default_rng(0)


def levels(*dims, dtype=np.uint8):
    return RNG.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, dims).astype(dtype)


def parameters(name, scale, zero, dtype=np.uint8):
    return {f"{name}_scale": np.float32(scale), f"{name}_zero": dtype(zero)}


def microsoft(kind, feeds, weights, opset=None, **attributes):
    """`opset` is an attribute here."""
    model = node_model(kind, feeds, weights, domain="com.microsoft", symbolic=False, **attributes)
    if opset:
        model.graph.node[0].attribute.append(onnx.helper.make_attribute("opset", opset))
    return model


X, Y, B = parameters("x", 0.031, 120), parameters("y", 0.043, 101), parameters("b", 0.017, 90)
UNIT = parameters("y", 1 / 256, 0)
SIGNED = {"w": levels(40, 9, dtype=np.int8) // 2, "w_scale": RNG.uniform(1e-3, 2e-3, 9).astype(np.float32)}
FILTERS = {"w": levels(6, 5, 3, 3, dtype=np.int8) // 2, **parameters("w", 0.002, 0, np.int8)}
BIAS = {"bias": RNG.integers(-5000, 5000, 9, np.int32)}


@pytest.mark.parametrize(
    ("kind", "dims", "weights", "attributes"),
    [
        ("QLinearAdd", (3, 20), {**X, "b": levels(20), **B, **Y}, {}),
        ("QLinearMul", (3, 20), {**X, "b": levels(3, 1), **B, **Y}, {}),
        ("QLinearSigmoid", (3, 20), X | UNIT, {}),
        ("QLinearLeakyRelu", (3, 20), X | Y, {"alpha": 0.2}),
        ("QLinearSoftmax", (2, 3, 4), X | UNIT, {"axis": 1, "opset": 13}),
        ("QLinearSoftmax", (2, 3, 4), X | UNIT, {"axis": 1, "opset": 11}),
        ("QLinearAveragePool", (1, 3, 7, 6), X | Y, {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1]}),
        ("QLinearGlobalAveragePool", (2, 3, 4, 5), X | Y, {}),
        ("QLinearGlobalAveragePool", (2, 3, 4, 5), X | Y, {"channels_last": 1}),
        ("QLinearConv", (1, 6, 7, 5), X | FILTERS | Y, {"channels_last": 1, "pads": [1, 1, 1, 1]}),
        ("QGemm", (4, 40), {**X, **SIGNED, "w_zero": np.zeros(9, np.int8), **BIAS, **Y}, {"alpha": 0.5}),
        (
            "QLinearConcat",
            (2, 5),
            {**Y, **X, "b": levels(2, 3), **B},
            {"axis": 1, "inputs": [*Y, "x", *X, "b", *B]},
        ),
        (
            "QLinearWhere",
            (2, 5),
            {"c": levels(2, 5) > 127, **X, "b": levels(2, 5), **B, **Y},
            {"inputs": ["c", "x", *X, "b", *B, *Y]},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_quantized_results_differ_only_at_ties(target, kind, dims, weights, attributes):
    feeds = {"x": np.random.default_rng(1).integers(0, 256, dims, np.uint8)}
    model = microsoft(kind, feeds, weights, **attributes)
    [actual], [expected] = fusile.compile(model, target).run(feeds), run_onnxruntime(model, feeds)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    difference = np.abs(actual.astype(int) - expected)
    assert difference.max() <= 1 and difference.mean() < 0.1


def test_quantized_mean(target):
    """ONNX Runtime has its schema, but no kernel."""
    x = np.uint8([[10, 20, 60], [0, 0, 255]])
    model = microsoft(
        "QLinearReduceMean", {"x": x}, parameters("x", 1, 10) | parameters("y", 5, 3), axes=[1], keepdims=0
    )
    assert fusile.compile(model, target).run({"x": x})[0].tolist() == [7, 18]


def test_products_with_float_results(target):
    feeds, bias = {"x": np.random.default_rng(2).standard_normal((2, 3, 40), np.float32)}, np.arange(9, dtype="f")
    weights = {**SIGNED, "w_zero": np.ones(9, np.int8), "bias": bias}
    assert_agrees(microsoft("DynamicQuantizeMatMul", feeds, weights), target, feeds)
    feeds = {"x": np.random.default_rng(3).integers(0, 256, (3, 40), np.uint8)}
    inputs = ["x", "w", "x_scale", "w_scale", "x_zero", "w_zero", "bias"]
    assert_agrees(microsoft("MatMulIntegerToFloat", feeds, weights | X, inputs=inputs), target, feeds)


def n_bits(bits, depth, zeros="none", **changes):
    rng, columns, blocks = np.random.default_rng(depth), 19, -(-depth // 32)
    weights = {
        "b": rng.integers(0, 256, (columns, blocks, 4 * bits), np.uint8),
        "scales": rng.standard_normal((columns, blocks), np.float32) / 2**bits,
    }
    if zeros == "packed":
        weights["zeros"] = rng.integers(0, 256, (columns, -(-blocks * bits // 8)), np.uint8)
    elif zeros != "none":
        weights["zeros"] = rng.uniform(0, 15, (columns, blocks)).astype(np.float32)
    if zeros == "reordered":
        weights["g_idx"] = rng.permutation(np.arange(depth, dtype=np.int32) // 32)
    feeds = {"a": rng.standard_normal((2, 3, depth), np.float32)}
    attributes = {"K": depth, "N": columns, "bits": bits, "block_size": 32} | changes
    return microsoft("MatMulNBits", feeds, weights, **attributes), feeds


@pytest.mark.parametrize(
    ("bits", "depth", "zeros"),
    [(4, 96, "none"), (4, 80, "packed"), (8, 64, "packed"), (2, 64, "none"), (4, 64, "float"), (4, 64, "reordered")],
)
def test_matmul_n_bits(target, bits, depth, zeros):
    model, feeds = n_bits(bits, depth, zeros)
    assert_agrees(model, target, feeds)


@pytest.mark.parametrize("zeros", ["none", "packed"])
def test_accuracy_level_4_rounds_the_activations_as_onnxruntime_does(target, zeros):
    (exact, feeds), (model, _) = n_bits(4, 80, zeros), n_bits(4, 80, zeros, accuracy_level=4)
    [y], [floats], [rounded] = (
        fusile.compile(model, target).run(feeds),
        *(run_onnxruntime(x, feeds) for x in (exact, model)),
    )
    assert np.linalg.norm(y - rounded) < 0.01 * np.linalg.norm(y - floats)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"N": 38}, "38 scales for 76 blocks"),
        ({"block_size": 0}, "blocks of 0"),
        ({"weight_prepacked": 1}, "prepacked"),
    ],
)
def test_matmul_n_bits_checks_its_attributes(changes, message):
    with pytest.raises(FusileError, match=message):
        fusile.parse_onnx(n_bits(4, 64, **changes)[0])
