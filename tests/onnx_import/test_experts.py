"""Mixtures of experts."""

import numpy as np
import pytest

import fusile
from tests.oracle import assert_agrees, assert_same, node_model, run_onnxruntime

EXPERTS, HIDDEN, INNER = 5, 32, 48
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.702, "activation_beta": 1.0}
QUANTIZED = ["x", "logits", "w1", "s1", "b1", "w2", "s2", "b2", "w3", "s3", "b3", "z1", "z2", "z3", "shares"]


def call(rng, *tokens):
    logits = rng.standard_normal((np.prod(tokens), EXPERTS), np.float32)
    return {"x": rng.standard_normal((*tokens, HIDDEN), np.float32), "logits": logits}


def layers(rng, gated):
    sizes = {"1": (EXPERTS, INNER * (1 + gated), HIDDEN), "2": (EXPERTS, HIDDEN, INNER)}
    weights = {f"w{name}": rng.standard_normal(size, np.float32) / 6 for name, size in sizes.items()}
    return weights | {f"b{name}": rng.standard_normal(size[:2], np.float32) for name, size in sizes.items()}


def mixture(kind, feeds, weights, **attributes):
    names = QUANTIZED if kind == "QMoE" else ["x", "logits", "w1", "b1", "w2", "b2", "w3", "b3"]
    inputs = [name if name in feeds | weights else "" for name in names]
    return node_model(kind, feeds, weights, inputs=inputs, domain="com.microsoft", **attributes)


def assert_native(model, target, *calls, tolerance=1e-5):
    """Only the CPU has kernels for all of it."""
    engine = assert_agrees(model, target, *calls, tolerance=tolerance)
    assert engine.variants == 1
    assert target != "cpu" or engine.host_steps == []


def quantized(rng, gated, bits, block, zeros):
    weights = layers(rng, gated)
    for layer in "12":
        *outer, depth = weights[f"w{layer}"].shape
        blocks = (*outer, depth // block) if block else outer
        weights[f"w{layer}"] = rng.integers(0, 256, (*outer, depth * bits // 8), np.uint8)
        weights[f"s{layer}"] = rng.uniform(0.2, 0.6, blocks).astype(np.float32) / 2**bits
        if zeros:
            weights[f"z{layer}"] = rng.integers(0, 256, (*blocks[:-1], -(-blocks[-1] * bits // 8)), np.uint8)
    return weights


@pytest.mark.parametrize(
    "attributes",
    [
        {"k": 1},
        {"k": 2, "activation_type": "gelu", "normalize_routing_weights": 1},
        {"k": 3, "swiglu_limit": 0.7, **SWIGLU},
    ],
    ids=["relu", "gelu", "swiglu"],
)
def test_floats(attributes, target, rng):
    calls = [call(rng, 2, 3), call(rng, 1, 1), call(rng, 3, 70)]
    model = mixture("MoE", calls[0], layers(rng, "swiglu_fusion" in attributes), **attributes)
    assert_native(model, target, *calls)


@pytest.mark.parametrize(
    ("bits", "block", "zeros"),
    [(4, 0, False), (4, 16, True), (8, 0, True), (2, 16, False), (4, 0, True)],
)
def test_quantized(bits, block, zeros, target, rng):
    calls = [call(rng, 6), call(rng, 1), call(rng, 150)]
    settings = {"k": 2, "expert_weight_bits": bits, **SWIGLU} | ({"block_size": block} if block else {})
    model = mixture("QMoE", calls[0], quantized(rng, True, bits, block, zeros), **settings)
    assert_native(model, target, *calls, tolerance=1e-4)


@pytest.mark.parametrize("normalize", [0, 1])
def test_shares_that_the_router_gives(normalize, rng):
    feeds = call(rng, 4) | {"shares": rng.random((4, EXPERTS), np.float32)}
    settings = {"k": 2, "activation_type": "silu", "normalize_routing_weights": normalize}
    assert_agrees(mixture("QMoE", feeds, quantized(rng, False, 4, 0, False), **settings), "ref", feeds, tolerance=1e-4)


@pytest.mark.parametrize("layout", ["halves", "apart"])
def test_other_layouts_of_the_gate(layout, rng):
    """ONNX Runtime's CPU kernel knows only the interleaved one."""
    feeds, weights = call(rng, 4), layers(rng, gated=True)
    expected = run_onnxruntime(mixture("MoE", feeds, weights, k=2, activation_type="swiglu", swiglu_fusion=1), feeds)
    for name in "wb":
        halves = [weights[f"{name}1"][:, start::2] for start in (0, 1)]
        parts = [np.concatenate(halves, 1)] if layout == "halves" else halves
        weights |= {f"{name}{layer}": part for layer, part in zip("13", parts, strict=False)}
    settings = {"activation_type": "swiglu", "swiglu_fusion": 2} if layout == "halves" else {"activation_type": "silu"}
    assert_same(fusile.compile(mixture("MoE", feeds, weights, k=2, **settings), "ref").run(feeds), expected)


@pytest.mark.parametrize("kind", ["MoE", "QMoE"])
def test_halves_and_fixed_sizes(kind, compiled, rng):
    def cast(arrays, dtype):
        return {name: x.astype(np.float16).astype(dtype) if x.dtype.kind == "f" else x for name, x in arrays.items()}

    feeds, weights = call(rng, 3), layers(rng, False) if kind == "MoE" else quantized(rng, False, 4, 0, False)
    narrow, wide = (
        (mixture(kind, cast(feeds, dtype), cast(weights, dtype), k=2, symbolic=False), cast(feeds, dtype))
        for dtype in (np.float16, np.float32)
    )
    [expected] = run_onnxruntime(*wide)
    assert_same(compiled(narrow[0]).run(narrow[1]), [expected.astype(np.float16)], 5e-3)


def test_an_expert_that_is_not_chosen_is_not_multiplied(target, rng):
    feeds, weights = call(rng, 9), layers(rng, gated=False)
    feeds["logits"][:, 2] = -99
    expected = run_onnxruntime(mixture("MoE", feeds, weights, k=2), feeds)
    weights["w1"][2] = weights["w2"][2] = np.nan
    assert_same(fusile.compile(mixture("MoE", feeds, weights, k=2), target).run(feeds), expected)


def test_routes_must_fit_the_experts(rng):
    feeds = call(rng, 2) | {"logits": np.zeros((2, 7), np.float32)}
    with pytest.raises(fusile.FusileError, match="routes to 7 experts, but has 5"):
        fusile.compile(mixture("MoE", feeds, layers(rng, gated=False)), "ref").run(feeds)
