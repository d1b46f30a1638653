"""Small networks of the kinds that people run, spelled as exporters spell them, with seeded weights."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx

from tests.oracle import parse_model


class Network(NamedTuple):
    model: onnx.ModelProto
    feeds: Callable[[int, int], dict]  # for a batch size and a length or an image size


def _weights(**dims):
    rng = np.random.default_rng(0)
    scaled = {name: rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]) or 1) for name, shape in dims.items()}
    return {
        name: np.float32(np.abs(data) + 0.5 if name.startswith("variance") else data) for name, data in scaled.items()
    }


def _images(batch, size):
    return {"x": np.random.default_rng(size).standard_normal((batch, 3, size, size + 3), np.float32)}


def resnet():
    text = """g (float[batch, 3, height, width] x) => (float[batch, 10] y) {
        c1 = Conv<strides = [2, 2], pads = [3, 3, 3, 3]>(x, w1)
        n1 = BatchNormalization(c1, scale, shift, mean, variance)
        r1 = Relu(n1)
        p1 = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(r1)
        c2 = Conv(p1, w2, b2)
        r2 = Relu(c2)
        c3 = Conv<pads = [1, 1, 1, 1]>(r2, w3)
        n3 = BatchNormalization(c3, scale, shift, mean, variance)
        s3 = Add(n3, p1)
        r3 = Relu(s3)
        c4 = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(r3, w4)
        c5 = Conv<strides = [2, 2]>(r3, w5)
        s5 = Add(c4, c5)
        r5 = Relu(s5)
        pooled = GlobalAveragePool(r5)
        flat = Flatten(pooled)
        y = Gemm<transB = 1>(flat, w6, b6)
    }"""
    norm = dict.fromkeys(["scale", "shift", "mean", "variance"], (24,))
    layers = {"w1": (24, 3, 7, 7), "w2": (18, 24, 1, 1), "b2": (18,), "w3": (24, 18, 3, 3), "w4": (40, 24, 3, 3)}
    return Network(parse_model(text, 17, _weights(**norm, **layers, w5=(40, 24, 1, 1), w6=(10, 40), b6=(10,))), _images)


def mobilenet():
    text = """g (float[batch, 3, height, width] x) => (float[batch, 20, h, w] y) <float zero = {0}, float six = {6}> {
        stem = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w1)
        wide = Conv(stem, w2, b2)
        a = Clip(wide, zero, six)
        spatial = Conv<group = 44, pads = [1, 1, 1, 1]>(a, w3, b2)
        b = Clip(spatial, zero, six)
        narrow = Conv(b, w4)
        skip = Add(stem, narrow)
        both = Concat<axis = 1>(skip, stem)
        grouped = Conv<group = 2, pads = [1, 1, 1, 1]>(both, w5)
        y = AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(grouped)
    }"""
    weights = _weights(
        w1=(12, 3, 3, 3), w2=(44, 12, 1, 1), b2=(44,), w3=(44, 1, 3, 3), w4=(12, 44, 1, 1), w5=(20, 12, 3, 3)
    )
    return Network(parse_model(text, 17, weights), _images)


def bert():
    text = """g (int64[batch, sequence] ids, int64[batch, sequence] mask) => (float[batch, sequence, 24] y)
    <int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[2] middle = {1, 2}, int64[2] heads = {-1, 8},
     int64[1] rest = {-1}, float unit = {1}, float half = {0.5}, float root2 = {1.4142135}, float square = {2},
     float lowest = {-3.4e38}, float epsilon = {1e-12}, float scale = {2.828427}> {
        dims = Shape(ids)
        length = Gather(dims, one)
        words = Gather(table, ids)
        places = Slice(positions, zero, length)
        embedded = Add(words, places)
        x = LayerNormalization(embedded, gain, bias)
        spread = Unsqueeze(mask, middle)
        kept = Cast<to = 1>(spread)
        dropped = Sub(unit, kept)
        penalty = Mul(dropped, lowest)
        split = Concat<axis = 0>(dims, heads)
        q0 = MatMul(x, wq)
        q1 = Add(bias, q0)
        q2 = Reshape(q1, split)
        q = Transpose<perm = [0, 2, 1, 3]>(q2)
        k0 = MatMul(x, wk)
        k1 = Reshape(k0, split)
        k = Transpose<perm = [0, 2, 3, 1]>(k1)
        v0 = MatMul(x, wv)
        v1 = Reshape(v0, split)
        v = Transpose<perm = [0, 2, 1, 3]>(v1)
        raw = MatMul(q, k)
        scaled = Div(raw, scale)
        scores = Add(scaled, penalty)
        weights = Softmax<axis = 3>(scores)
        mixed = MatMul(weights, v)
        turned = Transpose<perm = [0, 2, 1, 3]>(mixed)
        joined = Concat<axis = 0>(dims, rest)
        context = Reshape(turned, joined)
        up = MatMul(context, w1)
        u = Div(up, root2)
        curve = Erf(u)
        lifted = Add(curve, unit)
        gated = Mul(up, lifted)
        gelu = Mul(gated, half)
        down = MatMul(gelu, w2)
        sum = Add(down, x)
        mean = ReduceMean<axes = [-1]>(sum)
        centred = Sub(sum, mean)
        squares = Pow(centred, square)
        variance = ReduceMean<axes = [-1]>(squares)
        safe = Add(variance, epsilon)
        deviation = Sqrt(safe)
        normal = Div(centred, deviation)
        y = Mul(normal, gain)
    }"""
    square = dict.fromkeys(["wq", "wk", "wv"], (24, 24))
    weights = _weights(table=(50, 24), positions=(64, 24), gain=(24,), bias=(24,), w1=(24, 72), w2=(72, 24), **square)

    def feeds(batch, length):
        ids = np.random.default_rng(length).integers(0, 50, (batch, length))
        return {"ids": ids, "mask": np.int64(np.arange(length) <= length - 1 - np.arange(batch)[:, None] % length)}

    return Network(parse_model(text, 17, weights), feeds)


def decoder():
    """One layer, with grouped heads, rotary positions and a cache."""
    text = """g (int64[batch, n] ids, int64[batch, n] places,
        float[batch, 2, past, 8] keys, float[batch, 2, past, 8] values)
    => (float[batch, n, 32] y, float[batch, 2, all, 8] new_keys, float[batch, 2, all, 8] new_values) {
        x = Gather(table, ids)
        normal = RMSNormalization(x, gain)
        q0 = MatMul(normal, wq)
        k0 = MatMul(normal, wk)
        v = MatMul(normal, wv)
        q = RotaryEmbedding<num_heads = 4>(q0, cosines, sines, places)
        k = RotaryEmbedding<num_heads = 2>(k0, cosines, sines, places)
        mixed, new_keys, new_values =
            Attention<q_num_heads = 4, kv_num_heads = 2, is_causal = 1>(q, k, v, , keys, values)
        out = MatMul(mixed, wo)
        sum = Add(x, out)
        gate = MatMul(sum, w1)
        up = MatMul(sum, w2)
        open = Sigmoid(gate)
        silu = Mul(gate, open)
        gated = Mul(silu, up)
        down = MatMul(gated, w3)
        y = Add(sum, down)
    }"""
    layers = {"wq": (32, 32), "wk": (32, 16), "wv": (32, 16), "wo": (32, 32), "w1": (32, 48), "w2": (32, 48)}
    weights = _weights(table=(50, 32), gain=(32,), cosines=(64, 4), sines=(64, 4), w3=(48, 32), **layers)

    def feeds(batch, length):
        rng, past = np.random.default_rng(length), length // 2
        cache = {name: rng.standard_normal((batch, 2, past, 8), np.float32) for name in ("keys", "values")}
        return {"ids": rng.integers(0, 50, (batch, length)), "places": rng.integers(0, 64, (batch, length)), **cache}

    return Network(parse_model(text, 23, weights), feeds)


NETWORKS = {"resnet": resnet, "mobilenet": mobilenet, "bert": bert}
