"""A graph that grows a node at a time. ONNX Runtime runs each new node, which weeds out what is not valid."""

import math
import random
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper

from tests.oracle import onnxruntime_session
from tests.random_models.drift import BOOL, F16, F32, F64, I8, I32, I64, MOST, U8, Evaluation, Reject, Tensor

OPSET = 21


@dataclass(eq=False)
class Step:
    node: onnx.NodeProto
    reads: list
    writes: list


def model_of(graph):
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", OPSET)])


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def info(x, dims=None):
    return helper.make_tensor_value_info(x.name, code(x.dtype), [None] * x.rank if dims is None else dims)


@dataclass
class Graph:
    """Each tensor has a value in each run that is `live`. Runs differ in the sizes that are symbolic."""

    seed: int
    steps: list = field(default_factory=list)
    pool: list = field(default_factory=list)
    names: int = 0
    depth: int = 0

    def __post_init__(self):
        self.r, self.np = random.Random(self.seed), np.random.default_rng(self.seed)
        self.symbolic = self.chance(0.6)
        self.live = list(range(5 if self.symbolic else 1))
        self.float = self.pick(*[F32] * 8, F16, F64)
        self.grid, self.big = self.chance(0.5), self.chance(0.3)
        self.unnamed = self.chance(0.15)
        self.symbols = []

    def chance(self, p):
        return self.r.random() < p

    def pick(self, *options):
        return self.r.choice(options)

    def between(self, low, high):
        return self.r.randint(low, high)

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def size(self, most=20):
        if self.big and self.chance(0.4):
            most *= 4
        usual = [n for n in (1, 2, 3, 4, 5, 8, 9, 16, 17, 24, 32, 33, 48, 64, 65, 96, 128, 129, 256) if n <= most]
        return self.pick(*usual) if self.chance(0.5) else self.between(1, most)

    def dim(self, most=20, p=0.5):
        """A size, or a tuple with a size for each run. Run 3 has ones, and run 4 has zeros."""
        if not (self.symbolic and self.chance(p)):
            return self.size(most)
        if (fit := [s for s in self.symbols if max(s) <= most]) and self.chance(0.4):
            return self.pick(*fit)
        first = self.between(max(2, most // 3), max(most, 2))
        small, empty = (1 if self.chance(0.7) else first), (0 if self.chance(0.5) else first)
        self.symbols.append((first, first + 1, self.size(most), small, empty))
        return self.symbols[-1]

    def dims(self, x):
        shapes = [x.runs[run][0].shape for run in self.live]
        sizes = [dict(zip(self.live, axis, strict=True)) for axis in zip(*shapes, strict=True)]
        return [s[0] if len(set(s.values())) == 1 else tuple(s.get(run, 0) for run in range(5)) for s in sizes]

    def least(self, x, axis):
        """The smallest size but 0."""
        return min(x.runs[run][0].shape[axis] or 1 << 30 for run in self.live)

    def values(self, shape, dtype, scale=1.0):
        if math.prod(shape) > MOST:
            raise Reject
        if dtype.kind == "f":
            x = self.np.standard_normal(shape)
            x = np.round(x * 4) / 4 * 2.0 ** round(math.log2(scale)) if self.grid else x * scale
        elif dtype.itemsize == 1 and dtype != BOOL:
            x = self.np.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape)
        else:
            x = self.np.integers(0, 2, shape) if dtype == BOOL else self.np.integers(-9, 10, shape)
        return np.asarray(x).astype(dtype)

    def const(self, data, dtype=None):
        data = np.asarray(data, dtype)
        return Tensor(self.name("c"), {run: [data] * 3 for run in self.live}, constant=True)

    def ints(self, *values):
        return self.const(values, I64)

    def fed(self, make):
        return Tensor(self.name("x"), {run: [np.asarray(make(run))] * 3 for run in self.live})

    def input(self, dims, dtype=None, scale=1.0):
        dtype = self.float if dtype is None else dtype
        return self.fed(lambda run: self.values([d[run] if isinstance(d, tuple) else d for d in dims], dtype, scale))

    def weight(self, dims, dtype, scale=1.0, p=0.85):
        if all(isinstance(d, int) for d in dims) and self.chance(p):
            return self.const(self.values(dims, dtype, scale))
        return self.input(dims, dtype, scale)

    def take(self, ranks=range(7), kinds="f", make=None, fixed=None):
        """A recent tensor of such a rank and type, whose axis `fixed` has one size; or a new input."""
        found = [x for x in self.pool if x.rank in ranks and x.dtype.kind in kinds and x.runs[0][0].size]
        found = [x for x in found if fixed is None or isinstance(self.dims(x)[fixed], int)]
        if found and self.chance(0.95):
            return found[-1] if self.chance(0.7) else self.pick(*found)
        rank = self.pick(*[rank for rank in ranks if 0 < rank < 5] or ranks)
        dims = make() if make else [self.dim((300, 40, 20, 9, 5)[min(rank, 5) - 1]) for _ in range(rank)]
        if fixed is not None and isinstance(dims[fixed], tuple):
            dims[fixed] = dims[fixed][0]
        self.pool.append(
            self.input(
                dims, self.float if ("f" in kinds and self.chance(0.8)) or kinds == "f" else self.pick(I32, I64, I8, U8)
            )
        )
        return self.pool[-1]

    def partner(self, x, same=False):
        """Something that broadcasts with x."""
        dims = self.dims(x)

        def fits(y):
            pairs = list(zip(dims[::-1], self.dims(y)[::-1], strict=False))
            return self.dims(y) == dims if same else all(a == b or 1 in (a, b) for a, b in pairs)

        if (found := [y for y in self.pool if y.dtype == x.dtype and fits(y)]) and self.chance(0.5):
            return self.pick(*found)
        if not same:
            dims = [d if self.chance(0.5) else 1 for d in dims][self.between(0, x.rank) if self.chance(0.5) else 0 :]
        return self.weight(dims, x.dtype, p=0.7)

    def axis(self, x):
        return self.between(-x.rank, x.rank - 1)

    def op(self, kind, *inputs, outputs=1, captures=(), keep=True, certain=False, **attributes):
        reads = list(dict.fromkeys([x for x in (*inputs, *captures) if x is not None]))
        names = [self.name("t") for _ in range(outputs)]
        attributes = {key: value for key, value in attributes.items() if value is not None}
        node = helper.make_node(kind, [x.name if x else "" for x in inputs], names, **attributes)
        results = [onnx.ValueInfoProto(name=name) for name in names]
        try:
            one = onnxruntime_session(model_of(helper.make_graph([node], "one", [info(x) for x in reads], results)))
        except Exception as error:
            raise Reject from error
        runs = {}
        for run in self.live:
            try:
                runs[run] = Evaluation(one, kind, attributes, reads, run, self.np, bool(self.depth)).results(certain)
            except Reject:
                if run < 3 or self.chance(0.6):
                    raise
        self.live = list(runs)
        writes = [Tensor(name, {run: runs[run][i] for run in runs}) for i, name in enumerate(names)]
        writes[0].dequantized = kind == "DequantizeLinear"
        self.steps.append(Step(node, reads, writes))
        self.pool += writes if keep else []
        return writes[0] if outputs == 1 else writes


def grow(g, count, families):
    for _ in range(count * 6):
        before = len(g.steps)
        with suppress(Reject):
            g.pick(*families)(g)
        count -= len(g.steps) > before
        if not count:
            break


def needed(steps, outputs, cuts=()):
    wanted, kept = set(outputs), []
    for step in reversed(steps):
        if step not in cuts and wanted.intersection(step.writes):
            wanted.update(step.reads)
            kept.append(step)
    return kept[::-1]
