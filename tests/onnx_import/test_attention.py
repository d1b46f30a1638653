"""Attention in all its spellings, and the other fused layers of optimized transformers."""

import numpy as np
import onnx
import pytest
from onnxruntime.transformers.optimizer import FusionOptions, optimize_by_fusion

import fusile
from tests.oracle import assert_agrees, assert_compiled_once, assert_same, parse_model, run_onnxruntime

SIZES = [{"b": 2, "s": 3, "p": 4}, {"b": 1, "s": 1, "p": 2}, {"b": 3, "s": 5, "p": 0}]


def calls_for(model, rng, sizes=SIZES, **makers):
    """Feeds for each dict of sizes: batch, sequence, past and total. They are random unless `makers` has the name."""

    def feed(declared, size):
        tensor = declared.type.tensor_type
        shape = [size[dim.dim_param] if dim.dim_param else dim.dim_value for dim in tensor.shape.dim]
        data = makers[declared.name](**size) if declared.name in makers else rng.standard_normal(shape)
        return np.broadcast_to(data, shape).astype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type), order="C")

    return [{x.name: feed(x, {"t": size["s"] + size["p"], **size}) for x in model.graph.input} for size in sizes]


def lengths(b, t, **_):
    return np.maximum(t - np.arange(b), 1)


def padding_mask(b, t, **_):
    return np.arange(t) < lengths(b, t)[:, None]


def random_weights(rng, **shapes):
    return {name: rng.standard_normal(shape, "f") / 2 for name, shape in shapes.items()}


@pytest.mark.parametrize("opset", [23, 24])
def test_grouped_heads_with_a_cache_and_a_mask(target, rng, opset):
    model = parse_model(
        """g (float[b,s,32] q, float[b,s,16] k, float[b,s,16] v, bool[s,t] m, float[b,2,p,8] pk, float[b,2,p,8] pv)
            => (y, nk, nv) {
            y, nk, nv = Attention <q_num_heads=4, kv_num_heads=2, is_causal=1, softcap=2.0> (q, k, v, m, pk, pv)
        }""",
        opset,
    )
    assert_compiled_once(model, target, *calls_for(model, rng, m=lambda t, **_: np.arange(t) != 1))


def test_heads_that_cannot_be_grouped_are_refused():
    model = parse_model("g (float[1,3,2,4] q, float[1,2,2,4] k) => (y) { y = Attention(q, k, k) }", 23)
    with pytest.raises(fusile.FusileError, match="3 query heads cannot share 2"):
        fusile.compile(model, "ref")


@pytest.mark.parametrize(
    ("mask", "make", "attributes"),
    [
        ("[b]", lengths, "unidirectional=1"),
        ("[b,t]", padding_mask, "scale=0.2, mask_filter_value=-3.0"),
        ("[b,s,t]", lambda **size: padding_mask(**size)[:, None], "unidirectional=0"),
    ],
    ids=["lengths", "keys", "pairs"],
)
def test_projected_attention(target, rng, mask, make, attributes):
    model = parse_model(
        f"""g (float[b,s,6] x, int32{mask} m, float[2,b,2,p,4] past) => (y, present) {{
            y, present = com.microsoft.Attention <num_heads=2, {attributes}> (x, w, bias, m, past)
        }}""",
        weights=random_weights(rng, w=(6, 24), bias=24),
    )
    assert_compiled_once(model, target, *calls_for(model, rng, m=make))


def test_projected_attention_with_left_padding_a_bias_and_wider_values(target, rng):
    model = parse_model(
        """g (float[b,s,6] x, int32[n] m, float[1,2,s,s] extra) => (y) {
            y = com.microsoft.Attention <num_heads=2, qkv_hidden_sizes=[8, 8, 12]> (x, w, bias, m, "", extra)
        }""",
        weights=random_weights(rng, w=(6, 28), bias=28),
    )
    assert_agrees(model, target, *calls_for(model, rng, [{"b": 2, "s": 4, "p": 0, "n": 4}], m=lambda **_: [4, 3, 1, 0]))


@pytest.mark.parametrize("unidirectional", [0, 1])
def test_multi_head_attention(target, rng, unidirectional):
    model = parse_model(
        f"""g (float[b,s,8] q, float[b,s,8] k, float[b,s,8] v, int32[b,t] m, float[1,2,s,t] extra,
               float[b,2,p,4] pk, float[b,2,p,4] pv) => (y, nk, nv) {{
            y, nk, nv = com.microsoft.MultiHeadAttention <num_heads=2, unidirectional={unidirectional}>
                (q, k, v, bias, m, extra, pk, pv)
        }}""",
        weights=random_weights(rng, bias=24),
    )
    assert_compiled_once(model, target, *calls_for(model, rng, m=padding_mask))


def test_cross_attention_to_keys_that_have_heads(target, rng):
    model = parse_model(
        """g (float[b,s,8] q, float[b,2,t,4] k, float[b,2,t,4] v) => (y) {
            y = com.microsoft.MultiHeadAttention <num_heads=2> (q, k, v, bias)
        }""",
        weights=random_weights(rng, bias=24),
    )
    assert_compiled_once(model, target, *calls_for(model, rng))


def test_packed_queries_keys_and_values_equal_separate_ones(target, rng):
    """ONNX Runtime takes the packed form on a GPU only."""
    node = "=> (y) {{ y = com.microsoft.MultiHeadAttention <num_heads=2> ({}) }}"
    separate = parse_model("g (float[2,3,8] q, float[2,3,8] k, float[2,3,8] v)" + node.format("q, k, v"))
    packed = parse_model("g (float[2,3,2,3,4] qkv)" + node.format("qkv"))
    qkv = rng.standard_normal((2, 3, 2, 3, 4), "f")
    expected = run_onnxruntime(separate, {name: qkv[:, :, :, at].reshape(2, 3, 8) for at, name in enumerate("qkv")})
    assert_same(fusile.compile(packed, target).run({"qkv": qkv}), expected)


GENERATION = [{"b": 2, "s": 4, "p": 0}, {"b": 2, "s": 1, "p": 4}, {"b": 1, "s": 3, "p": 5}]
DENSE = {"last": lambda t, **_: t - 1, "total": lambda t, **_: t}


def grouped_model(rng, attributes, inputs="q, k, v", width=64, extra=""):
    return parse_model(
        f"""g (float[b,s,{width}] q, float[b,s,32] k, float[b,s,32] v, float[b,2,p,16] pk, float[b,2,p,16] pv,
               int32[b] last, int32 total) => (y, nk, nv) {{
            y, nk, nv = com.microsoft.GroupQueryAttention <num_heads=4, kv_num_heads=2, {attributes}>
                ({inputs}, pk, pv, last, total {extra})
        }}""",
        weights=random_weights(rng, cos=(12, 8), sin=(12, 8), sink=4),
    )


@pytest.mark.parametrize(
    "variety",
    [
        {"attributes": "do_rotary=1", "extra": ", cos, sin"},
        {"attributes": "do_rotary=1, rotary_interleaved=1", "extra": ", cos, sin", "inputs": 'q, "", ""', "width": 128},
        {"attributes": "local_window_size=2, softcap=1.5, scale=0.3"},
        {"attributes": "smooth_softmax=1"},
        {"attributes": "causal=0", "extra": ', "", "", "", "", sink'},
    ],
    ids=lambda variety: variety["attributes"],
)
def test_group_query_attention_from_prompt_to_tokens(target, rng, variety):
    model = grouped_model(rng, **variety)
    assert_compiled_once(model, target, *calls_for(model, rng, GENERATION, **DENSE))


def test_group_query_attention_with_a_ragged_batch_in_a_roomy_cache(target, rng):
    model = grouped_model(rng, "do_rotary=1", extra=", cos, sin")
    calls = calls_for(model, rng, [{"b": 3, "s": 1, "p": 9}], last=lambda **_: [5, 0, 2], total=lambda **_: 6)
    assert_compiled_once(model, target, *calls)


@pytest.mark.parametrize("stage", [1, 2])
def test_group_query_attention_with_given_positions_shows_its_scores(target, rng, stage):
    model = parse_model(
        f"""g (float[b,s,64] q, float[b,1,p,16] pk, float[b,1,p,16] pv, int32[b] last, int32 total, int64[b,s] at,
               float[b,1,s,t] extra) => (y, nk, nv, scores) {{
            y, nk, nv, scores = com.microsoft.GroupQueryAttention
                <num_heads=2, kv_num_heads=1, do_rotary=1, qk_output={stage}>
                (q, "", "", pk, pv, last, total, cos, sin, at, extra)
        }}""",
        weights=random_weights(rng, cos=(12, 8), sin=(12, 8)),
    )
    calls = calls_for(model, rng, GENERATION, **DENSE, at=lambda b, s, **_: rng.integers(8, size=(b, s)))
    assert_compiled_once(model, target, *calls)


@pytest.mark.parametrize("attribute", ["sliding_window_cache=1", 'k_quant_type="PER_TENSOR"'])
def test_unsupported_caches_are_refused_by_name(rng, attribute):
    with pytest.raises(fusile.FusileError, match=f"does not support its {attribute.partition('=')[0]}"):
        fusile.compile(grouped_model(rng, attribute), "ref")


@pytest.mark.parametrize(
    ("x", "positions", "attributes"),
    [
        ("[b,s,24]", "[1]", "interleaved=0"),
        ("[b,s,24]", "[b,s]", "num_heads=2, rotary_embedding_dim=8, interleaved=1"),
        ("[b,3,s,8]", "[b,s]", "interleaved=0"),
    ],
)
def test_rotary_embedding(target, rng, x, positions, attributes):
    model = parse_model(
        f"""g (float{x} x, int64{positions} at) => (y) {{
            y = com.microsoft.RotaryEmbedding <{attributes}> (x, at, cos, sin)
        }}""",
        weights=random_weights(rng, cos=(12, 4), sin=(12, 4)),
    )
    calls = calls_for(model, rng, at=lambda s, **_: 2 if positions == "[1]" else rng.integers(12, size=s))
    assert_compiled_once(model, target, *calls)


@pytest.mark.parametrize(
    ("outputs", "node"),
    [
        ("y", "y = com.microsoft.Gelu(x)"),
        ("y", "y = com.microsoft.BiasGelu(x, bias)"),
        ("y", "y = com.microsoft.FastGelu(x, bias)"),
        ("y", "y = com.microsoft.QuickGelu <alpha=1.5> (x)"),
        ("y", "y = com.microsoft.FusedMatMul <transB=1, alpha=0.5> (x, skip)"),
        ("y", "y = com.microsoft.FusedMatMul <transA=1, transBatchA=1, transBatchB=1> (x, skip)"),
        ("y, inverse", "y, inverse = SimplifiedLayerNormalization <epsilon=0.1> (x, gamma)"),
        ("y, sum", 'y, "", "", sum = com.microsoft.SkipLayerNormalization(x, skip, gamma, beta, bias)'),
        ("y, sum", 'y, "", "", sum = com.microsoft.SkipSimplifiedLayerNormalization(x, skip, gamma, bias)'),
    ],
)
def test_fused_layers(target, rng, outputs, node):
    weights = random_weights(rng, gamma=8, beta=8, bias=8)
    model = parse_model(f"g (float[b,s,8] x, float[b,s,8] skip) => ({outputs}) {{ {node} }}", weights=weights)
    assert_compiled_once(model, target, *calls_for(model, rng))


@pytest.mark.parametrize(
    "inputs",
    ["ids, kinds, words, places, segments, gamma, beta, m", 'ids, "", words, places, "", gamma, beta, "", kinds'],
)
def test_embed_layer_normalization(target, rng, inputs):
    model = parse_model(
        f"""g (int32[b,s] ids, int32[b,s] kinds, int32[b,s] m) => (y, counts, sum) {{
            y, counts, sum = com.microsoft.EmbedLayerNormalization({inputs})
        }}""",
        weights=random_weights(rng, words=(9, 8), places=(6, 8), segments=(2, 8), gamma=8, beta=8),
    )
    calls = calls_for(
        model,
        rng,
        ids=lambda b, s, **_: rng.integers(9, size=(b, s)),
        kinds=lambda s, **_: np.arange(s) % 2,
        m=lambda b, s, **_: padding_mask(b, s),
    )
    assert_compiled_once(model, target, *calls)


ENCODER_LAYER = """g (float[b,s,16] tokens, int64[b,s] m) => (float[b,s,16] y) {
    x = LayerNormalization <axis=-1, epsilon=1e-5> (tokens, gamma, beta)
    m1 = Unsqueeze(m, axis1)  m2 = Unsqueeze(m1, axis2)  m3 = Cast <to=1> (m2)  m4 = Sub(one, m3)  m5 = Mul(m4, low)
    q1 = MatMul(x, wq)  q2 = Add(q1, bq)  q3 = Reshape(q2, heads)  q = Transpose <perm=[0,2,1,3]> (q3)
    k1 = MatMul(x, wk)  k2 = Add(k1, bk)  k3 = Reshape(k2, heads)  k = Transpose <perm=[0,2,3,1]> (k3)
    v1 = MatMul(x, wv)  v2 = Add(v1, bv)  v3 = Reshape(v2, heads)  v = Transpose <perm=[0,2,1,3]> (v3)
    s1 = MatMul(q, k)  s2 = Div(s1, two)  s3 = Add(s2, m5)  s4 = Softmax <axis=3> (s3)
    a1 = MatMul(s4, v)  a2 = Transpose <perm=[0,2,1,3]> (a1)  a3 = Reshape(a2, merged)
    a4 = MatMul(a3, wo)  a5 = Add(a4, bo)  a6 = Add(a5, x)
    h = LayerNormalization <axis=-1, epsilon=1e-5> (a6, gamma, beta)
    f1 = MatMul(h, wf)  f2 = Add(f1, bf)
    g1 = Div(f2, root)  g2 = Erf(g1)  g3 = Add(g2, one)  g4 = Mul(f2, g3)  y = Mul(g4, half)
}"""


def test_a_layer_that_onnx_runtime_has_optimized(target, rng):
    weights = random_weights(rng, gamma=16, beta=16)
    for name in "qkvof":
        weights |= random_weights(rng, **{f"w{name}": (16, 16), f"b{name}": 16})
    numbers = {"one": 1, "two": 2, "half": 0.5, "root": 2**0.5, "low": -10000}
    integers = {"axis1": [1], "axis2": [2], "heads": [0, 0, 4, 4], "merged": [0, 0, 16]}
    weights |= {name: np.array(value, "f") for name, value in numbers.items()}
    weights |= {name: np.int64(value) for name, value in integers.items()}
    model = parse_model(ENCODER_LAYER, opset=17, weights=weights)
    del model.opset_import[1:]
    options = FusionOptions("bert")
    options.enable_shape_inference = False  # it would need sympy
    optimized = optimize_by_fusion(model, "bert", num_heads=4, hidden_size=16, optimization_options=options).model
    assert {"Attention", "SkipLayerNormalization", "BiasGelu"} <= {node.op_type for node in optimized.graph.node}
    calls = calls_for(optimized, rng, m=lambda b, s, **_: padding_mask(b, s))
    assert_compiled_once(optimized, target, *calls)
