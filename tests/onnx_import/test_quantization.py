import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import fusile
from fusile.ops.block_formats import FORMATS
from tests.oracle import assert_agrees, node_model, parse_model


def random_bytes(rng, dims, dtype=np.uint8):
    return rng.integers(0, 256, dims, np.uint8).view(dtype)


@pytest.mark.parametrize("kind", ["QuantizeLinear", "DequantizeLinear"])
@pytest.mark.parametrize(
    ("columns", "parameters", "attributes"),
    [
        (6, (), {"opset": 10}),
        (6, (6,), {"opset": 13, "axis": -2}),
        (6, (2, 2, 3), {"block_size": 3}),
        (7, (2, 3, 3), {"block_size": 3}),
    ],
)
def test_each_granularity(target, rng, kind, columns, parameters, attributes):
    x = random_bytes(rng, (2, columns, 3), np.int8)
    feeds = {"x": x.astype(np.float32) if kind == "QuantizeLinear" else x}
    weights = {"scale": np.float32(rng.random(parameters) + 0.1), "zero": random_bytes(rng, parameters, np.int8)}
    for symbolic in (False, True):
        assert_agrees(node_model(kind, feeds, weights, symbolic=symbolic, **attributes), target, feeds)


def test_blocks_must_match_their_scales():
    feeds, weights = {"x": np.zeros((2, 8), np.int8)}, {"scale": np.ones((2, 3), np.float32)}
    with pytest.raises(fusile.FusileError, match="2 blocks, but 3 scales"):
        fusile.parse_onnx(node_model("DequantizeLinear", feeds, weights, symbolic=False, block_size=4))


def test_dynamic_quantization_at_any_size(target, rng):
    inputs = [rng.standard_normal((3, 5), np.float32), -rng.random((9, 2), np.float32), np.zeros((2, 2), np.float32)]
    model = node_model("DynamicQuantizeLinear", {"x": inputs[0]}, outputs=3)
    assert assert_agrees(model, target, *({"x": x} for x in inputs)).variants == 1


def test_integer_matmul_is_exact_with_zero_points_by_row_and_column(target, rng):
    a, b = random_bytes(rng, (3, 3000)), random_bytes(rng, (3000, 3), np.int8)
    weights = {"b": b, "a_zero": np.uint8([0, 255, 7]), "b_zero": np.int8([-128, 127, 3])}
    [y] = fusile.compile(node_model("MatMulInteger", {"a": a}, weights), target).run({"a": a})
    expected = (a.astype(np.int32) - weights["a_zero"][:, None]) @ (b.astype(np.int32) - weights["b_zero"])
    np.testing.assert_array_equal(y, expected, strict=True)


def test_quantized_convolution_pads_with_the_zero_point(target, rng):
    calls = [{"x": random_bytes(rng, dims)} for dims in [(2, 4, 5, 5), (1, 4, 8, 3)]]
    weights = {
        "x_scale": np.float32(0.02),
        "x_zero": np.uint8(100),
        "w": random_bytes(rng, (6, 2, 3, 3)),
        "w_scale": rng.random(6, np.float32) / 50,
        "w_zero": np.full(6, 120, np.uint8),
        "y_scale": np.float32(0.1),
        "y_zero": np.uint8(128),
        "bias": rng.integers(-9000, 9000, 6, np.int32),
    }
    model = node_model("QLinearConv", calls[0], weights, group=2, pads=[1, 1, 1, 1])
    assert assert_agrees(model, target, *calls).variants == 1


@pytest.mark.parametrize("name", FORMATS)
def test_block_format(rng, name):
    elements, record, _ = FORMATS[name]
    feeds = {"x": random_bytes(rng, 60 * record.itemsize)}
    model = node_model("DequantizePacked", feeds, opset=29, format=name, shape=[30, 2 * elements])
    with np.errstate(all="ignore"):
        [expected] = ReferenceEvaluator(model).run(None, feeds)
    np.testing.assert_array_equal(fusile.compile(model, "ref").run(feeds)[0], expected, strict=True)


@pytest.mark.parametrize(
    ("name", "message"), [("gguf:q4_0", "17 bytes, not 18"), ("gguf:q4_k", "whole blocks"), ("q4", "is not one of")]
)
def test_a_payload_that_does_not_fit_is_refused(name, message):
    model = node_model(
        "DequantizePacked", {"x": np.zeros(17, np.uint8)}, opset=29, symbolic=False, format=name, shape=[32]
    )
    with pytest.raises(fusile.FusileError, match=message):
        fusile.parse_onnx(model)


@pytest.mark.parametrize("spelling", ["bits = 3", "radix = 3, group_size = 5"])
def test_packed_codes_of_any_count_unpack_again(target, rng, spelling):
    model = parse_model(
        f"""g (uint8[rows, n] x) => (uint8[rows, n] y) {{
            words = Pack<{spelling}>(x)
            dims = Shape(x)  count = Gather(dims, last)
            y = Unpack<{spelling}>(words, count)
        }}""",
        opset=29,
        weights={"last": np.int64(-1)},
    )
    engine = fusile.compile(model, target)
    for dims in [(2, 7), (3, 40), (2, 1), (2, 0)]:
        x = rng.integers(0, 3, dims, np.uint8)
        np.testing.assert_array_equal(engine.run({"x": x})[0], x, strict=True)
    assert engine.variants == 1
