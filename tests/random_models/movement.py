"""Families of nodes that move elements, or compute sizes."""

import math

import numpy as np
from onnx import numpy_helper

from tests.random_models.arithmetic import epilogue, unary
from tests.random_models.drift import BOOL, F32, I32, I64, Reject, kinds, largest
from tests.random_models.graph import code


def image(g, rank=None):
    def make():
        n = rank or g.pick(3, 4, 4, 4, 4, 5)
        return [g.dim(3), g.size(g.pick(8, 40, 70)), *(g.dim((40, 18, 7)[n - 3], 0.4) for _ in range(n - 2))]

    return g.take([rank] if rank else [3, 4, 5], make=make, fixed=1)


def shape_of(g, x, changes=None, order=None):
    """The shape of x as exporters compute it."""
    shape, changes = g.op("Shape", x, keep=False), changes or {}
    parts = [
        g.ints(changes[i]) if i in changes else g.op("Gather", shape, g.ints(i), keep=False)
        for i in order or range(x.rank)
    ]
    return g.op("Concat", *parts, axis=0, keep=False)


def view(g):
    x = g.take(range(1, 7), "fiub" if g.chance(0.3) else "f")
    dims, axis = g.dims(x), g.axis(x)
    kind = g.pick(
        *kinds("""Transpose Transpose Transpose Merge Divide Reorder Flatten Unsqueeze Squeeze Expand Tile
        Slice Slice Slice Split Trilu Depth Space""")
    )
    if kind == "Transpose":
        return g.op(kind, x, perm=g.r.sample(range(x.rank), x.rank))
    if kind == "Merge":
        at = axis % x.rank
        return g.op("Reshape", x, shape_of(g, x, {at: -1}, [i for i in range(x.rank) if i != at + 1]))
    if kind == "Divide":
        at, size = axis % x.rank, math.gcd(*np.atleast_1d(dims[axis]).tolist())
        factor = g.pick(*[d for d in range(1, size + 1) if size % d == 0] or [1])
        return g.op(
            "Reshape",
            x,
            shape_of(g, x, {at: factor, 9: -1}, [*range(at), *g.r.sample([at, 9], 2), *range(at + 1, x.rank)]),
        )
    if kind == "Reorder":
        return g.op("Reshape", x, shape_of(g, x, order=g.r.sample(range(x.rank), x.rank)), allowzero=1)
    if kind == "Flatten":
        return g.op(kind, x, axis=axis)
    if kind == "Squeeze" and 1 in dims:
        return g.op(kind, x, g.ints(dims.index(1)))
    if kind in ("Unsqueeze", "Squeeze"):
        return g.op("Unsqueeze", x, g.ints(axis))
    if kind == "Expand":
        return g.op(kind, x, g.ints(*[2] * g.pick(0, 0, 1), *[g.size(5) if d == 1 else 1 for d in dims]))
    if kind == "Tile":
        return g.op(kind, x, g.ints(*[g.pick(1, 1, 2, 3) for _ in dims]))
    if kind == "Split":
        size = dims[axis]
        if isinstance(size, int) and g.chance(0.6):
            cuts = sorted(g.between(0, size) for _ in range(g.between(1, 2)))
            return g.op(kind, x, g.ints(*np.diff([0, *cuts, size])), axis=axis, outputs=len(cuts) + 1)
        return g.op(kind, x, axis=axis, num_outputs=2, outputs=2)
    if kind == "Trilu":
        return g.op(kind, x, g.const(g.between(-2, 2), I64), upper=g.between(0, 1))
    if kind == "Depth":
        return g.op("DepthToSpace", image(g, 4), blocksize=2, mode=g.pick("DCR", "CRD"))
    if kind == "Space":
        return g.op("SpaceToDepth", image(g, 4), blocksize=2)
    axes, bounds = g.r.sample(range(x.rank), g.pick(1, 1, g.between(1, x.rank))), []
    for axis in axes:
        size, step = x.runs[0][0].shape[axis], g.pick(1, 1, 1, 2, 3, -1, -2)
        low, high = g.between(0, size // 2), g.between(size // 2 + 1, size + 1)
        low, high = g.pick(low, low, low - size, 0), g.pick(high, high, high - size - 1, 2**62)
        bounds.append((low, high, step) if step > 0 else (high, g.pick(low, -(2**62)), step))

    def vector(column):
        return g.ints(*column) if g.chance(0.9) else g.fed(lambda run: np.array(column, I64))

    starts, ends, steps = map(vector, zip(*bounds, strict=True))
    return g.op("Slice", x, starts, ends, g.ints(*axes), steps)


def concat(g):
    x = g.take(range(1, 7), g.pick("f", "f", "fiub"))
    axis = g.pick(g.axis(x), min(1, x.rank - 1)) % x.rank

    def others(y):
        return [d for i, d in enumerate(g.dims(y)) if i != axis]

    found = [y for y in g.pool if (y.dtype, y.rank) == (x.dtype, x.rank) and others(y) == others(x)]
    parts = [x]
    for _ in range(g.between(1, 3)):
        dims = [g.dim(9, 0.3) if i == axis else d for i, d in enumerate(g.dims(x))]
        parts.append(
            g.pick(*found) if g.chance(0.5) else unary(g, g.pick(*found)) if g.chance(0.6) else g.weight(dims, x.dtype)
        )
    epilogue(g, g.op("Concat", *g.r.sample(parts, len(parts)), axis=axis - g.pick(0, x.rank)))


def pad(g):
    x, mode = g.take(range(1, 6), g.pick("f", "fiu")), g.pick("constant", "constant", "reflect", "edge", "wrap")
    most = [min(3, g.least(x, i) - 1) if mode in ("reflect", "wrap") else 3 for i in range(x.rank)]
    low = (
        -1
        if mode == "constant"
        and g.chance(0.2)
        and all(g.least(x, i) > 2 and x.runs[run][0].size for i in range(x.rank) for run in g.live)
        else 0
    )
    pads = [g.between(low, m) if g.chance(0.5) else 0 for m in most * 2]
    if mode != "constant" and any(not x.runs[run][0].size for run in g.live):
        raise Reject
    g.op(
        "Pad",
        x,
        g.ints(*pads),
        *[g.const(g.pick(0, 1, 3), x.dtype)] * (mode == "constant" and g.chance(0.5)),
        mode=mode,
    )


def index(g):
    x, kind = (
        g.take(range(1, 6), g.pick("f", "f", "fiu")),
        g.pick(*kinds("Gather Gather Gather GatherElements GatherND ScatterElements ScatterND NonZero Compress Range")),
    )
    axis, dims = g.axis(x), g.dims(x)

    def shape(run):
        return x.runs[run][0].shape

    def within(run, axis, size):
        return g.np.integers(
            -shape(run)[axis], max(shape(run)[axis], 1), [d[run] if isinstance(d, tuple) else d for d in size]
        )

    if kind == "Gather":
        size, n = g.pick([], [g.size(6)], [g.size(3), g.size(4)]), min(g.least(x, axis), 999)
        if g.chance(0.5):
            return epilogue(g, g.op(kind, x, g.const(g.np.integers(-n, n, size), g.pick(I32, I64)), axis=axis))
        size = [g.dim(6) for _ in size]
        return epilogue(g, g.op(kind, x, g.fed(lambda run: within(run, axis, size)), axis=axis))
    if kind == "GatherElements":
        dims[axis] = g.dim(6)
        return g.op(kind, x, g.fed(lambda run: within(run, axis, dims)), axis=axis)
    if kind == "NonZero":
        rows = g.op("Transpose", g.op(kind, g.op("Greater", x, g.const(0, x.dtype))))
        return epilogue(g, g.op("GatherND", x, rows))
    if kind == "Compress":
        return epilogue(g, g.op(kind, x, g.input([dims[axis]], BOOL), axis=axis))
    if kind == "Range":
        size = g.op("Gather", g.op("Shape", x, keep=False), g.const(axis, I64), keep=False)
        size = g.op(
            "Div",
            g.op("Add", size, g.const(g.pick(0, 0, -1), I64), keep=False),
            g.const(g.pick(1, 2, 3), I64),
            keep=False,
        )
        return g.op("Gather", x, g.op(kind, g.const(0, I64), size, g.const(g.pick(1, 2), I64)), axis=axis)
    reduction = g.pick("none", "none", "add", "max", "min", "mul")
    if kind == "ScatterElements":
        count = g.between(1, min(g.least(x, axis), 5))
        if reduction == "none":
            places = g.fed(
                lambda run: g.np.random(shape(run)).argsort(axis)[(slice(None),) * (axis % x.rank) + (slice(count),)]
            )
        else:
            places = g.fed(
                lambda run: within(run, axis, [count if i == axis % x.rank else d for i, d in enumerate(dims)])
            )
        return epilogue(g, g.op(kind, x, places, g.weight(g.dims(places), x.dtype), axis=axis, reduction=reduction))
    depth = g.between(1, x.rank)

    def rows(run):
        flat = g.np.permutation(math.prod(shape(run)[:depth]))[:4]
        return np.stack(np.unravel_index(flat, shape(run)[:depth]), -1) if flat.size else np.zeros((0, depth), I64)

    places = g.const(rows(0)) if len(g.live) == 1 and g.chance(0.5) else g.fed(rows)
    if kind == "GatherND":
        return g.op(kind, x, places)
    return epilogue(
        g, g.op(kind, x, places, g.weight([g.dims(places)[0], *dims[depth:]], x.dtype), reduction=reduction)
    )


def number(g, x, depth):
    """One int64, computed from the sizes of x as exporters do."""

    def op(kind, *inputs, **attributes):
        return g.op(kind, *inputs, keep=False, certain=True, **attributes)

    if not depth:
        if g.chance(0.12):
            return g.fed(lambda run: np.array([g.between(-4, 8)], I64))
        return op("Gather", op("Shape", x), g.ints(g.axis(x)))
    a = number(g, x, g.between(0, depth - 1))
    b = g.ints(g.pick(1, 2, 2, 3, 4, 7, 8, -1, -2, -3)) if g.chance(0.65) else number(g, x, g.between(0, depth - 1))
    kind = g.pick(*kinds("Add Sub Sub Mul Div Div Mod Mod Min Max Neg Abs Where float float"))
    if kind in ("Neg", "Abs"):
        return op(kind, a)
    if kind == "Where":
        return op(kind, op(g.pick("Less", "Equal", "GreaterOrEqual"), a, b), number(g, x, 0), g.pick(a, b))
    if kind == "float":
        real = op("Cast", a, to=code(F32))
        factor = (
            g.const([g.pick(0.5, 2, 3, 0.1, 0.3, 0.7, 1.5, 1 / 3, -2, 0.6)], F32)
            if g.chance(0.7)
            else op("Cast", b, to=code(F32))
        )
        real = op(g.pick("Mul", "Div", "Div", "Add"), real, factor)
        return op("Cast", op(g.pick("Floor", "Ceil", "Round", "Identity"), real), to=code(I64))
    return op(kind, *g.pick((a, b), (a, b), (b, a)), fmod=g.pick(0, 0, 1) if kind == "Mod" else None)


def sizes(g):
    x = g.take(range(1, 5), make=lambda: [g.dim(20, 0.8) for _ in range(g.between(1, 3))])
    n, axis = number(g, x, g.between(1, 4)), g.between(0, x.rank - 1)
    kind = g.pick(*kinds("Slice Slice Slice Pad Range Tile Gather Split Fill Trilu Value"))
    if max(largest(n.runs[run][0]) for run in g.live) > 200:
        raise Reject
    if kind == "Slice":
        ends = g.r.sample(
            [n, g.pick(g.ints(0), g.ints(-1), g.ints(2**62), number(g, x, 1), g.op("Add", n, g.ints(1), keep=False))], 2
        )
        y = g.op(kind, x, *ends, g.ints(axis), g.ints(g.pick(1, 1, 1, 2, -1, -3)))
    elif kind == "Pad":
        if any(not x.runs[run][0].size or x.runs[run][0].shape[axis] + n.runs[run][0][0] < 1 for run in g.live):
            raise Reject
        y = g.op(
            kind,
            x,
            g.op("Concat", *g.r.sample([n, g.ints(g.between(0, 2))], 2), axis=0, keep=False),
            None,
            g.ints(axis),
        )
    elif kind == "Range":
        ends = [g.op("Squeeze", end, keep=False) for end in g.r.sample([n, number(g, x, 1)], 2)]
        y = g.op("Cast", g.op(kind, *ends, g.const(g.pick(1, 2, -1, -3), I64)), to=code(x.dtype))
    elif kind == "Tile":
        y = g.op(kind, x, g.op("Concat", *(n if i == axis else g.ints(1) for i in range(x.rank)), axis=0, keep=False))
    elif kind == "Gather":
        y = g.op(kind, x, n, axis=axis)
    elif kind == "Split":
        rest = g.op("Sub", g.op("Shape", x, start=axis, end=axis + 1, keep=False), n, keep=False)
        y = g.op(kind, x, g.op("Concat", n, rest, axis=0, keep=False), axis=axis, outputs=2)[g.between(0, 1)]
    elif kind == "Fill":
        y = g.op("ConstantOfShape", n, value=numpy_helper.from_array(np.ones(1, x.dtype)))
    elif kind == "Trilu":
        y = g.op(kind, x, g.op("Squeeze", n, keep=False), upper=g.between(0, 1))
    else:
        y = g.op("Add", x, g.op("Cast", n, to=code(x.dtype)))
    epilogue(g, y)
