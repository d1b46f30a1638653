"""Single nodes of `com.microsoft`: against ONNX Runtime, or against the plain spelling where only its GPUs run them."""

import ml_dtypes
import numpy as np
import pytest

import fusile
from tests.oracle import assert_agrees, assert_compiled_once, assert_same, node_model, parse_model, run_onnxruntime

RNG = np.random.default_rng(0)


def floats(*dims):
    return RNG.standard_normal(dims, np.float32)


def levels(*dims, high=256, dtype=np.uint8):
    return RNG.integers(0, high, dims).astype(dtype)


def microsoft(kind, feeds, weights=None, **settings):
    return node_model(kind, feeds, weights, domain="com.microsoft", **settings)


def named(*arrays, prefix="x"):
    return {f"{prefix}{at}": np.asarray(array) for at, array in enumerate(arrays)}


CONV, GEMM = [floats(4, 3, 3, 3), floats(4)], [floats(5, 4), floats(4)]
TABLES = [np.cos(floats(9, 6)), np.sin(floats(9, 6))]
TURNED = [floats(2, 2, 3, 12), levels(3, 2, 3, high=9, dtype=np.int64)]


@pytest.mark.parametrize(
    ("kind", "feeds", "weights", "attributes"),
    [
        ("FusedConv", [floats(2, 3, 5, 6)], CONV, {"activation": "HardSigmoid", "activation_params": [0.3, 0.4]}),
        ("FusedConv", [floats(2, 3, 5, 6)], CONV, {"activation": "LeakyRelu", "activation_params": [0.3]}),
        ("FusedConv", [floats(2, 3, 5, 6)], [*CONV, floats(2, 4, 3, 4)], {"activation": "Tanh"}),
        ("FusedGemm", [floats(3, 5)], GEMM, {"activation": "Selu", "activation_alpha": 2.0, "activation_gamma": 0.5}),
        ("FusedGemm", [floats(5, 3)], GEMM, {"activation": "Softsign", "transA": 1, "alpha": 0.5}),
        ("NhwcMaxPool", [levels(2, 7, 6, 3)], [], {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 0]}),
        ("ConvTransposeWithDynamicPads", [floats(1, 4, 3, 3)], [CONV[0], np.int64([1, 0, 0, 1])], {}),
        ("TransposeMatMul", [floats(2, 5, 3)], GEMM[:1], {"transA": 1, "alpha": 2.0}),
        ("MatMulInteger16", [levels(3, 5, high=9000, dtype=np.int16)], [levels(5, 4, dtype=np.int16)], {}),
        ("GatedRMSNorm", [floats(2, 12)], [floats(4), floats(2, 12)], {}),
        ("GatedRMSNorm", [floats(2, 12)], [floats(12), floats(2, 12)], {"activation": "sigmoid"}),
        ("GatedAdd", [floats(2, 4), floats(2, 4), floats(2, 1)], [], {}),
        ("ScaledSiLU", [floats(2, 4)], [], {"alpha": 0.3}),
        ("ScaledSiLU", [floats(2, 4)], [np.float32(3)], {"alpha": 0.3}),
        ("MRotaryEmbedding", TURNED, TABLES, {"mrope_section": [1, 2, 3], "scale": 0.5}),
        ("MRotaryEmbedding", TURNED, TABLES, {"mrope_section": [3, 2, 1], "mrope_layout": 1, "interleaved": 1}),
        ("CDist", [floats(3, 5), floats(4, 5)], [], {"metric": "euclidean"}),
        ("CDist", [floats(3, 5), floats(4, 5)], [], {"metric": "sqeuclidean"}),
        ("UnfoldTensor", [floats(2, 9, 3)], [], {"dim": 1, "size": 4, "step": 2}),
        ("ExpandDims", [floats(2, 3)], [np.int32(-2)], {}),
        ("Range", [np.int32(2), np.int32(7)], [], {}),
        ("Trilu", [floats(3, 4)], [np.int64(1)], {"upper": 0}),
        ("Pad", [floats(3, 4)], [np.int64([[1, 0, 0, 2]]), np.float32([5])], {}),
        ("GatherND", [floats(3, 4)], [np.int32([[2, 1], [0, 3]])], {}),
        ("GridSample", [floats(1, 2, 4, 5), floats(1, 3, 3, 2)], [], {"padding_mode": "border"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_against_onnxruntime(kind, feeds, weights, attributes):
    feeds = named(*feeds)
    assert_agrees(microsoft(kind, feeds, named(*weights, prefix="w"), **attributes), "ref", feeds)


GROUP_NORM = """
    first = Transpose<perm=[0, 3, 1, 2]>({})
    n = GroupNormalization<num_groups=2>(first, x1, x2)
    s = Sigmoid(n) a = Mul(n, s)
    y0 = Transpose<perm=[0, 2, 3, 1]>(a)"""
IMAGES = [floats(2, 3, 4, 6), floats(6), floats(6)]


@pytest.mark.parametrize(
    ("kind", "feeds", "attributes", "plain"),
    [
        ("BiasAdd", [floats(2, 3, 6), floats(6), floats(2, 3, 6)], {}, "y0 = Sum(x0, x1, x2)"),
        (
            "BiasSplitGelu",
            [floats(2, 3, 6), floats(6)],
            {},
            "s = Add(x0, x1) a, b = Split<axis=2, num_outputs=2>(s) g = Gelu(b) y0 = Mul(a, g)",
        ),
        (
            "GemmFastGelu",
            [floats(3, 5), *GEMM],
            {},
            'p = Gemm(x0, x1, x2) y0 = Gelu<approximate="tanh">(p)',
        ),
        ("GroupNorm", IMAGES, {"groups": 2, "activation": 1}, GROUP_NORM.format("x0")),
        (
            "GroupNorm",
            [floats(2, 6, 3, 4), *IMAGES[1:]],
            {"groups": 3, "activation": 0, "channels_last": 0},
            "y0 = GroupNormalization<num_groups=3>(x0, x1, x2)",
        ),
        (
            "SkipGroupNorm",
            [*IMAGES, floats(2, 6), floats(6)],
            {"groups": 2, "activation": 1, "outputs": 2},
            "k = Constant<value_ints=[1, 2]>() u = Unsqueeze(x3, k) y1 = Sum(x0, u, x4)" + GROUP_NORM.format("y1"),
        ),
        (
            "NhwcConv",
            [floats(2, 5, 6, 3), floats(4, 2, 3, 3), floats(4)],
            {"strides": [1, 2]},
            """a = Transpose<perm=[0, 3, 1, 2]>(x0) w = Transpose<perm=[0, 3, 1, 2]>(x1)
            c = Conv<strides=[1, 2]>(a, w, x2) y0 = Transpose<perm=[0, 2, 3, 1]>(c)""",
        ),
        (
            "NhwcFusedConv",
            [floats(2, 5, 6, 3), *CONV, floats(2, 3, 4, 4)],
            {"activation": "Relu"},
            """a = Transpose<perm=[0, 3, 1, 2]>(x0) c = Conv(a, x1, x2)
            t = Transpose<perm=[0, 2, 3, 1]>(c) s = Add(t, x3) y0 = Relu(s)""",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isalpha() else "",
)
def test_against_the_plain_spelling(kind, feeds, attributes, plain):
    feeds = named(*feeds)
    model = microsoft(kind, feeds, symbolic=False, **attributes)
    inputs = ", ".join(f"float{list(data.shape)} {name}" for name, data in feeds.items())
    outputs = ", ".join(f"float[] {each.name}" for each in model.graph.output)
    expected = run_onnxruntime(parse_model(f"g ({inputs}) => ({outputs}) {{ {plain} }}"), feeds)
    assert_same(fusile.compile(model, "ref").run(feeds), expected)


@pytest.mark.parametrize("segments", [False, True])
def test_quantized_embeddings(segments, target):
    feeds = {name: levels(2, 3, high=2, dtype=np.int32) for name in ["ids", "mask", *["kinds"] * segments]}
    feeds["mask"] = np.int32([[1, 1, 1], [1, 0, 0]])
    tables = {"w": levels(5, 8), "p": levels(4, 8), "s": levels(2, 8), "g": levels(8), "b": levels(8)}
    scales = {f"{name}_scale": np.float32(RNG.uniform(0.01, 0.02)) for name in tables}
    weights = tables | scales | {f"{name}_zero": levels() for name in tables}
    names = ["ids", "kinds", *tables, "mask", *list(weights)[5:]]
    inputs = [name if segments or name[0] not in "ks" else "" for name in names]
    assert_compiled_once(microsoft("QEmbedLayerNormalization", feeds, weights, inputs=inputs, outputs=2), target, feeds)


def test_quantized_attention_with_a_scale_for_each_column_and_a_past(target):
    feeds = {"x": levels(2, 3, 8), "mask": np.int32([5, 4]), "past": floats(2, 2, 2, 2, 4)}
    weights = {"w": levels(8, 24, high=64), "b": floats(24), "xs": np.float32(0.01), "ws": abs(floats(24)) / 50}
    weights |= {"xz": np.uint8(120), "wz": levels(24, high=64)}
    inputs = ["x", "w", "b", "xs", "ws", "mask", "xz", "wz", "past"]
    model = microsoft("QAttention", feeds, weights, inputs=inputs, outputs=2, num_heads=2, unidirectional=1)
    assert_agrees(model, target, feeds)


def with_fixed_cache(new, filled):
    parts = {name: floats(2, new, 8) for name in "qkv"} | {name: floats(2, 2, 6, 4) for name in ("pk", "pv")}
    return parts | {"filled": np.int32([filled])}


@pytest.mark.parametrize("unidirectional", [0, 1])
def test_attention_with_a_cache_of_fixed_size(unidirectional, target):
    calls = [with_fixed_cache(*each) for each in [(3, 0), (1, 3), (2, 4)]]
    inputs = ["q", "k", "v", "", "", "", "pk", "pv", "filled"]
    model = microsoft(
        "MultiHeadAttention", calls[0], inputs=inputs, outputs=3, num_heads=2, unidirectional=unidirectional
    )
    engine = assert_agrees(model, target, *calls)
    assert engine.variants == 1
    with pytest.raises(fusile.FusileError, match="7 tokens do not fit a cache for 6"):
        engine.run(with_fixed_cache(2, 5))


def test_attention_of_one_token():
    feeds = with_fixed_cache(1, 3) | {"mask": np.int32([[1, 1, 1, 1], [0, 1, 1, 1]]), "bias": floats(24)}
    inputs = ["q", "k", "v", "mask", "", "pk", "pv", "filled", "", "", "bias"]
    settings = {"outputs": 3, "num_heads": 2, "past_present_share_buffer": 1}
    assert_agrees(microsoft("DecoderMaskedMultiHeadAttention", feeds, inputs=inputs, **settings), "ref", feeds)


@pytest.mark.parametrize(("kind", "transposed"), [(0, 1), (1, 1), (1, 0)])
def test_bitsandbytes_codes(kind, transposed):
    feeds = {"a": floats(2, 3, 21 if transposed else 5)}
    weights = {"b": levels(53), "absmax": abs(floats(7))}
    settings = {"K": 21, "N": 5, "block_size": 16, "quant_type": kind}
    if transposed:
        assert_agrees(microsoft("MatMulBnb4", feeds, weights, **settings), "ref", feeds)
    else:  # ONNX Runtime has this only for training
        unit = {"a": np.eye(21, dtype=np.float32)}
        [matrix] = run_onnxruntime(microsoft("MatMulBnb4", unit, weights, **settings), unit)
        engine = fusile.compile(microsoft("MatMulBnb4", feeds, weights, transB=0, **settings), "ref")
        assert_same(engine.run(feeds), [feeds["a"] @ matrix.T])


@pytest.mark.parametrize(
    ("table", "scales", "zeros", "attributes"),
    [
        (levels(5, 24), (5, 3), levels(5, 2), {}),
        (levels(5, 2, 10), (5, 2, 3), levels(5, 2, 1), {"bits": 2, "quantize_axis": -1}),
        (levels(5, 40), (5, 3), None, {"bits": 8}),
        (levels(5, 40, high=16, dtype=ml_dtypes.uint4), (5, 3), levels(5, 3, high=16, dtype=ml_dtypes.uint4), {}),
        (levels(40, 5, high=16, dtype=ml_dtypes.int4), (3, 5), None, {"gather_axis": 1, "quantize_axis": 0}),
        (levels(3, 40, high=16, dtype=ml_dtypes.int4), (3, 3), None, {"gather_axis": 1}),
        (floats(5, 32).astype(ml_dtypes.float8_e4m3fn), (5, 2), None, {}),
        (floats(5, 32).astype(ml_dtypes.float8_e5m2), (1, 1), None, {"block_size": 0}),
    ],
    ids=lambda value: str(getattr(value, "dtype", "")),
)
def test_gather_of_quantized_blocks(table, scales, zeros, attributes, target):
    weights = {"table": table, "scales": floats(*scales)} | ({} if zeros is None else {"zeros": zeros})
    feeds = {"ids": np.int64([[4, 0, -1], [2, 37, -50]])}
    inputs = ["table", "ids", *list(weights)[1:]]
    model = microsoft("GatherBlockQuantized", feeds, weights, inputs=inputs, **{"block_size": 16} | attributes)
    assert_compiled_once(model, target, feeds)
