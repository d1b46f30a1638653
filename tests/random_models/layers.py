"""Families of nodes that make the layers of networks."""

import math

import numpy as np

from tests.random_models.arithmetic import binary, epilogue, unary
from tests.random_models.drift import BOOL, F32, I32
from tests.random_models.movement import image, shape_of


def window(g, x, pool=False):
    n = x.rank - 2
    if g.chance(0.4):
        k = g.pick(1, 3, 3, 3, 2, 5)
        return {
            "kernel_shape": [k] * n,
            "pads": [g.pick(0, k // 2, k // 2)] * 2 * n,
            "strides": [g.pick(1, 1, 1, 2)] * n,
        }
    kernel = [g.pick(1, 2, 3, 3, 4, 5, 7) for _ in range(n)] if g.chance(0.7) else [3] * n
    found = {"kernel_shape": kernel, "strides": [g.pick(1, 1, 1, 2, 3) for _ in range(n)]}
    if g.chance(0.2) and all(s <= k for s, k in zip(found["strides"], kernel, strict=True)):
        return found | {"auto_pad": g.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
    if g.chance(0.3):
        found["dilations"] = [g.pick(1, 2, 3) for _ in range(n)]
    return found | {"pads": [g.between(0, k - 1 if pool else k) if g.chance(0.7) else 0 for k in kernel * 2]}


def grouping(g, channels):
    group = g.pick(1, 1, 1, channels, g.pick(*[d for d in range(1, channels + 1) if channels % d == 0]))
    return group, group * (g.pick(1, 1, 1, 2, 3) if group == channels > 1 else g.size(max(2, 48 // group)))


def conv(g):
    x = image(g)
    channels, attributes = g.dims(x)[1], window(g, x)
    group, filters = grouping(g, channels)
    shape = [filters, channels // group, *attributes["kernel_shape"]]
    w = g.weight(shape, x.dtype, math.prod(shape[1:]) ** -0.5)
    y = g.op("Conv", x, w, *[g.weight([filters], x.dtype)] * g.between(0, 1), group=group, **attributes)
    if g.chance(0.3):
        y = batch_norm(g, y)
    epilogue(g, y)


def batch_norm(g, x):
    c = g.dims(x)[1]
    variance = g.const(g.np.uniform(0.5, 2, c), x.dtype)
    return g.op("BatchNormalization", x, *(g.weight([c], x.dtype, p=0.95) for _ in range(3)), variance)


def conv_transpose(g):
    x = image(g)
    channels, attributes = g.dims(x)[1], window(g, x, pool=True)
    group, filters = grouping(g, channels)
    if "pads" in attributes and g.chance(0.4):
        attributes["output_padding"] = [g.between(0, s - 1) for s in attributes["strides"]]
    w = g.weight([channels, filters // group, *attributes["kernel_shape"]], x.dtype, (channels / group * 3) ** -0.5)
    epilogue(
        g, g.op("ConvTranspose", x, w, *[g.weight([filters], x.dtype)] * g.between(0, 1), group=group, **attributes)
    )


def pool(g):
    x, kind = image(g), g.pick("MaxPool", "MaxPool", "AveragePool", "AveragePool", "LpPool", "Global")
    if kind == "Global":
        return g.op(g.pick("GlobalAveragePool", "GlobalMaxPool"), x)
    attributes = window(g, x, pool=True)
    if "pads" in attributes:
        attributes["ceil_mode"] = g.pick(0, 0, 1)
    if "dilations" in attributes:
        attributes["pads"] = [0] * 2 * (x.rank - 2)  # or a window could hold nothing but padding
    if kind == "AveragePool":
        attributes["count_include_pad"] = g.between(0, 1)
    indices = kind == "MaxPool" and g.chance(0.15) and not g.depth and not any(map(x.drift, g.live))
    g.op(kind, x, outputs=1 + indices, **attributes)
    return None


def linear(g, x, width=None):
    k, n = g.dims(x)[-1], width or g.size(g.pick(20, 70, 140))
    y = g.op("MatMul", x, g.weight([k, n], x.dtype, max(np.max(k), 1) ** -0.5, p=0.95))
    return g.op(g.pick("Add", "Add", "Mul"), y, g.weight([n], x.dtype)) if g.chance(0.6) else y


def matmul(g):
    x = g.take(range(1, 6), g.pick("f", "f", "f", "fi"))
    *batch, k = g.dims(x)
    scale, form = (
        max(np.max(k), 1) ** -0.5,
        g.pick("weights", "siblings", "batched", "batched", "left", "self", "gemm", "vector", "einsum"),
    )
    if form in ("weights", "siblings"):
        y = [linear(g, x) for _ in range(1 if form == "weights" else g.between(2, 3))][-1]
    elif form == "vector":
        y = g.op("MatMul", x, g.weight([k], x.dtype, scale))
    elif form == "gemm" and x.rank == 2:
        ta, tb, n = g.between(0, 1), g.between(0, 1), g.dim(50, 0.2)
        m, k = g.dims(x)[:: -1 if ta else 1]
        c = [g.weight(g.pick([n], [m, 1], [m, n], [], [1, n]), x.dtype)] * g.between(0, 1)
        w = g.weight([n, k] if tb else [k, n], x.dtype, scale)
        y = g.op("Gemm", x, w, *c, transA=ta, transB=tb, alpha=g.pick(1.0, 0.5, -2.0), beta=g.pick(1.0, 0.25, 0.0))
    elif form == "einsum":
        sizes = dict(zip("abcde", g.dims(x), strict=False)) | {"y": g.dim(9), "z": g.size(9)}
        left, right = "abcde"[: x.rank], g.r.sample(list(sizes), g.between(1, 3))
        kept = [c for c in sizes if (c in left or c in right) and g.chance(0.7)]
        equation = f"{left},{''.join(right)}->{''.join(g.r.sample(kept, len(kept)))}"
        y = g.op("Einsum", x, g.weight([sizes[c] for c in right], x.dtype), equation=equation)
    elif form == "self" and x.rank > 1:
        turned = g.op("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
        y = g.op("MatMul", *g.r.sample([x, turned], 2))
    else:
        outer = [g.size(3) if d == 1 else g.pick(d, d, 1) for d in batch[:-1]][g.pick(0, 0, 1) :]
        if form == "left" and batch:
            y = g.op("MatMul", g.weight([*outer, g.dim(40, 0.2), batch[-1]], x.dtype, scale), x)
        else:
            y = g.op("MatMul", x, g.weight([*outer, k, g.dim(40, 0.3)], x.dtype, scale, p=0.4))
    epilogue(g, y)


def softmax(g, x, axis):
    form = g.pick("Softmax", "Softmax", "Softmax", "LogSoftmax", "spelt", "sum")
    if form.endswith("max"):
        return g.op(form, x, axis=axis)
    x = g.op("Exp", g.op("Sub", x, g.op("ReduceMax", x, g.ints(axis)))) if form == "spelt" else g.op("Sigmoid", x)
    return g.op("Div", x, g.op("ReduceSum", x, g.ints(axis if g.chance(0.8) else g.axis(x))))


def attention(g):
    x = g.take([3], make=lambda: [g.dim(3), g.dim(40, 0.8), g.size(40)], fixed=2)
    (batch, _length, _), shared, repeat, width = g.dims(x), g.between(1, 3), g.pick(1, 1, 2, 3), g.size(20)
    memory = x if g.chance(0.6) else g.input([batch, g.dim(50, 0.8), g.size()], x.dtype)

    def heads(source, count, width):
        return g.op(
            "Transpose",
            g.op("Reshape", linear(g, source, count * width), g.ints(0, 0, count, width)),
            perm=[0, 2, 1, 3],
        )

    q, k, v = (
        heads(x, shared * repeat, width),
        heads(memory, shared, width),
        heads(memory, shared, g.pick(width, g.size())),
    )
    if g.chance(0.4):
        past = g.dim(40, 0.9)
        k, v = (g.op("Concat", g.input([batch, shared, past, g.dims(t)[3]], x.dtype), t, axis=2) for t in (k, v))
    if repeat > 1:
        axis = g.pick(2, 2, 2, 1)
        counts = g.ints(*[repeat if i == axis else 1 for i in range(5)])
        k, v = (
            g.op(
                "Reshape",
                g.op("Expand", g.op("Unsqueeze", t, g.ints(axis)), counts),
                shape_of(g, t, {1: shared * repeat}),
                allowzero=1,
            )
            for t in (k, v)
        )
    scores = g.op("MatMul", q, g.op("Transpose", k, perm=[0, 1, 3, 2]))
    scores = g.op(g.pick("Mul", "Div"), scores, g.const(g.pick(0.25, 0.7, 2), x.dtype))
    mask = g.pick(None, "add", "where", "causal", "any")
    if mask == "add":
        scores = g.op("Add", scores, g.partner(scores))
    elif mask == "where":
        scores = g.op("Where", g.input([g.pick(d, 1) for d in g.dims(scores)], BOOL), scores, g.const(-30, x.dtype))
    elif mask == "causal":
        ones = g.op("Expand", g.const(True), g.op("Shape", scores, start=2, keep=False), keep=False)
        scores = g.op("Where", g.op("Trilu", ones, upper=0), scores, g.const(-np.inf, x.dtype), keep=False)
        scores = g.op("Softmax", scores)
    elif mask == "any":
        scores = g.pick(unary, binary)(g, scores)
    weights = scores if mask == "causal" else softmax(g, scores, g.pick(-1, -1, -1, 3, 2, 1))
    y = g.op("MatMul", g.pick(unary, binary)(g, weights) if g.chance(0.2) else weights, v)
    if g.chance(0.7):
        y = g.op("Reshape", g.op("Transpose", y, perm=[0, 2, 1, 3]), g.ints(0, 0, shared * repeat * g.dims(v)[3]))
    epilogue(g, y)


def norm(g):
    x, form = (
        g.take(range(2, 6)),
        g.pick("layer", "spelt", "spelt", "rms", "softmax", "softmax", "instance", "group", "batch", "lp", "lrn"),
    )
    dims, axis = g.dims(x), g.pick(-1, g.axis(x))
    if form == "layer":
        y = g.op(
            "LayerNormalization",
            x,
            *(g.weight(dims[axis:], x.dtype) for _ in range(g.between(1, 2))),
            axis=axis,
            epsilon=0.01,
        )
    elif form in ("spelt", "rms"):
        axes = sorted({axis % x.rank, g.pick(axis, g.axis(x)) % x.rank})
        if form == "spelt":
            x = g.op("Sub", x, g.op("ReduceMean", x, g.ints(*axes)))
        square = g.op("Mul", x, x) if g.chance(0.5) else g.op("Pow", x, g.const(2, x.dtype))
        variance = g.op(
            "ReduceMean", square, g.ints(*axes if g.chance(0.7) else [g.axis(x)]), keepdims=int(g.chance(0.9))
        )
        y = g.op("Div", x, g.op("Sqrt", g.op("Add", variance, g.const(0.01, x.dtype))))
    elif form == "softmax":
        y = softmax(g, x, axis)
    elif form == "lp":
        y = g.op("LpNormalization", g.op("Add", g.op("Abs", x), g.const(0.5, x.dtype)), axis=axis, p=g.between(1, 2))
    elif form == "lrn":
        y = g.op("LRN", image(g, 4), size=g.pick(1, 3, 5), alpha=0.1)
    else:
        x = image(g)
        c = g.dims(x)[1]
        if form == "batch":
            y = batch_norm(g, x)
        elif form == "instance":
            y = g.op("InstanceNormalization", x, g.weight([c], x.dtype), g.weight([c], x.dtype), epsilon=0.01)
        else:
            groups = grouping(g, c)[0]
            y = g.op("Reshape", x, g.ints(0, groups, -1))
            y = g.op("InstanceNormalization", y, g.weight([groups], x.dtype), g.weight([groups], x.dtype), epsilon=0.01)
            y = g.op("Reshape", y, g.op("Shape", x, keep=False))
    epilogue(g, y)


def resize(g):
    x, mode = image(g), g.pick("nearest", "nearest", "linear", "linear", "cubic")
    attributes = {
        "coordinate_transformation_mode": g.pick("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
    }
    if mode == "nearest":  # with factors that are exact, or a tie would depend on rounding
        attributes = {"coordinate_transformation_mode": g.pick("half_pixel", "asymmetric")}
        attributes["nearest_mode"] = g.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    if mode == "nearest" or g.chance(0.5):
        factors = (
            (1, 2, 2, 4, 0.5) if mode == "nearest" else (2, 2, 3) if "corners" in str(attributes) else (2, 3, 1.5, 0.75)
        )
        return g.op(
            "Resize",
            x,
            None,
            g.const([1, 1, *(g.pick(*factors) for _ in range(x.rank - 2))], F32),
            mode=mode,
            **attributes,
        )
    g.op(
        "Resize", x, None, None, shape_of(g, x, {i: g.size(16) + 1 for i in range(2, x.rank)}), mode=mode, **attributes
    )
    return None


def recurrent(g):
    x, kind = (
        g.take([3], make=lambda: [g.dim(7), g.dim(4), g.size()], fixed=2),
        g.pick("LSTM", "LSTM", "GRU", "GRU", "RNN"),
    )
    (_, batch, width), hidden, direction = g.dims(x), g.size(18), g.pick("forward", "reverse", "bidirectional")
    ways, gates = 1 + (direction == "bidirectional"), {"LSTM": 4, "GRU": 3, "RNN": 1}[kind] * hidden

    def maybe(dims):
        return g.weight(dims, x.dtype, 0.5) if g.chance(0.5) else None

    def lengths(run):
        steps, count, _ = x.runs[run][0].shape
        return g.np.integers(1, max(steps, 1) + 1, count).astype(I32)

    w, r = (g.weight([ways, gates, n], x.dtype, 0.7 * n**-0.5) for n in (width or 1, hidden))
    rest = [maybe([ways, 2 * gates]), g.fed(lengths) if g.chance(0.3) else None, maybe([ways, batch, hidden])]
    rest += [maybe([ways, batch, hidden]), maybe([ways, 3 * hidden])] if kind == "LSTM" else []
    reset = g.between(0, 1) if kind == "GRU" else None
    g.op(
        kind,
        x,
        w,
        r,
        *rest,
        outputs=2 + (kind == "LSTM"),
        hidden_size=hidden,
        direction=direction,
        linear_before_reset=reset,
    )
