"""How exactly a tensor's value is known.

Beside each tensor run two twins, which get a rounding error's worth of noise after every inexact operator. How far they
drift sets the tolerance of that tensor, so an exact result must match exactly. A Floor or a comparison is kept only if
no element of its operand is within that drift of a step.
"""

from dataclasses import dataclass

import numpy as np
import onnxruntime

F16, F32, F64, I8, U8, I32, I64, BOOL = map(np.dtype, ("f2", "f4", "f8", "i1", "u1", "i4", "i8", "?"))
NOISE = {F16: 1e-3, F32: 4e-7, F64: 1e-14}
SLACK = 12  # tolerance, in drifts of the twins
MOST = 400_000  # elements of a tensor


def kinds(text):
    return tuple(text.split())


MOVES = kinds("""Identity Transpose Reshape Flatten Squeeze Unsqueeze Slice Split Concat Pad Gather GatherElements
    GatherND Expand Tile Where Relu Abs Neg Max Min Clip MaxPool GlobalMaxPool ReduceMax ReduceMin Trilu DepthToSpace
    SpaceToDepth Floor Ceil Round Sign TopK ConstantOfShape Compress ReverseSequence OneHot Range Shape""")
EXACT_ON_A_GRID = kinds("""Add Sub Mul Sum MatMul Gemm Conv ConvTranspose ReduceSum CumSum DequantizeLinear Cast PRelu
    ScatterND ScatterElements Einsum ReduceL1""")
POINTWISE = kinds("Add Sub Mul Div Cast Sqrt Reciprocal DequantizeLinear PRelu LeakyRelu")
STEPS = kinds("Floor Ceil Round Sign Greater Less GreaterOrEqual LessOrEqual Equal QuantizeLinear")
NEEDS_EXACT = kinds("ArgMax ArgMin TopK NonZero Mod DynamicQuantizeLinear Hardmax")
NEEDS_ELEMENTS = kinds("""ReduceMean ArgMax ArgMin GlobalAveragePool GlobalMaxPool Resize ConvTranspose LSTM GRU RNN
    Scan DynamicQuantizeLinear InstanceNormalization""")
WITH_BODIES = kinds("If Loop Scan")
ROUNDING_OFTEN = kinds("If Loop Scan LSTM GRU RNN Resize")


class Reject(Exception):
    """The node is not valid here, or its result would be too large or too uncertain."""


@dataclass(eq=False)
class Tensor:
    name: str
    runs: dict  # for each set of sizes: the array and its two twins
    constant: bool = False
    dequantized: bool = False

    @property
    def dtype(self):
        return self.runs[0][0].dtype

    @property
    def rank(self):
        return self.runs[0][0].ndim

    def drift(self, run):
        x, *twins = self.runs[run]
        with np.errstate(invalid="ignore"):
            return max(0.0 if t is x else float(np.nan_to_num(abs(t.astype(F64) - x)).max(initial=0)) for t in twins)


def largest(x):
    return float(abs(x[np.isfinite(x)].astype(F64)).max(initial=0))


def bits(x):
    """How many bits the values need in a common fixed-point form."""
    x = x[np.isfinite(x) & (x != 0)].astype(F64)
    if not x.size:
        return 0
    mantissa, exponent = np.frexp(abs(x))
    whole = (mantissa * 2.0**53).astype(I64)
    return int(exponent.max() - (np.log2(whole & -whole) + exponent - 53).min())


@dataclass
class Evaluation:
    """One node at one set of sizes."""

    session: onnxruntime.InferenceSession
    kind: str
    attributes: dict
    reads: list
    run: int
    rng: np.random.Generator
    in_body: bool  # where later iterations have other values

    def __post_init__(self):
        self.arrays = [x.runs[self.run][0] for x in self.reads]
        self.drifts = [x.drift(self.run) for x in self.reads]

    def results(self, certain):
        """Each with its twins. Those that are `certain` get no noise."""
        self._check_meaning()
        results, found = self._call(self.arrays), []
        for y in results:
            if y.size > MOST or y.ndim > 6 or np.isnan(y).any() or largest(y) > (2e3 if y.dtype == F16 else 1e6):
                raise Reject
            if np.isinf(y).any() and not any(np.isinf(a).any() for a in self.arrays):
                raise Reject
        twins, exact = self._twins(results), certain or self._is_exact(results)
        for y, *pair in zip(results, *twins, strict=True):
            if any(twin.shape != y.shape for twin in pair):
                raise Reject
            if y.dtype.kind == "f" and not exact:
                noise = self._noise(y)
                pair = [np.asarray(t + noise * self.rng.choice([-1, -0.7, 0.8, 1], y.shape), y.dtype) for t in pair]
            found.append([y, *pair])
            if y.dtype.kind == "f" and Tensor("", {0: found[-1]}).drift(0) > 0.03 * max(largest(y), 1e-2):
                raise Reject
        return found

    def _call(self, arrays):
        try:
            return self.session.run(None, {x.name: np.asarray(a) for x, a in zip(self.reads, arrays, strict=True)})
        except Exception as error:
            raise Reject from error

    def _check_meaning(self):
        """ONNX Runtime takes some operands to which ONNX gives no meaning."""
        kind, attributes, x = self.kind, self.attributes, self.arrays[0] if self.arrays else None
        if "kernel_shape" in attributes and kind != "ConvTranspose":
            kernel = attributes["kernel_shape"]
            pads, dilations = attributes.get("pads", [0] * 6), attributes.get("dilations", [1] * 3)
            for i, k in enumerate(kernel):
                reach = 1 if attributes.get("auto_pad", "").startswith("SAME") else (k - 1) * dilations[i] + 1
                if not x.shape[2 + i] or x.shape[2 + i] + pads[i] + pads[len(kernel) + i] < reach:
                    raise Reject
        if kind in NEEDS_ELEMENTS and 0 in x.shape[1 if "Pool" in kind else 0 :]:
            raise Reject
        if kind in ("Div", "Mod") and x.dtype.kind != "f" and not self.arrays[-1].all():
            raise Reject

    def _twins(self, results):
        kind, operands = self.kind, list(zip(self.arrays, self.drifts, strict=True))
        steps = kind in STEPS or (kind == "Cast" and results[0].dtype.kind != "f")
        if self.in_body and (steps or kind in NEEDS_EXACT):
            raise Reject
        if not any(self.drifts):
            return [results, results]
        if kind in NEEDS_EXACT or (kind != "DequantizeLinear" and any(d and a.dtype.kind != "f" for a, d in operands)):
            raise Reject
        if not steps:
            return [self._call([x.runs[self.run][twin] for x in self.reads]) for twin in (1, 2)]

        def pushed(way):
            return [(a + way * (-1) ** i * SLACK * d).astype(a.dtype) if d else a for i, (a, d) in enumerate(operands)]

        twins = [self._call(pushed(way)) for way in (1, -1)]
        if kind != "QuantizeLinear" and any((twin[0] != results[0]).any() for twin in twins):
            raise Reject
        return twins

    @property
    def _may_be_winograd(self):
        has_threes = self.kind == "Conv" and self.arrays[-1].size and 3 in self.attributes["kernel_shape"]
        return has_threes and not self.reads[0].dequantized

    def _is_exact(self, results):
        if self.kind not in EXACT_ON_A_GRID or any(self.drifts) or self._may_be_winograd or self.in_body:
            return self.kind in MOVES or self.attributes.get("mode") == "nearest"
        first = self.arrays[0]
        needed = max(bits(a) for a in (*self.arrays, *results) if a.dtype.kind == "f" or a is first)
        return needed <= (7 if F16 in (results[0].dtype, first.dtype) else 20) and max(map(bits, self.arrays)) <= 16

    def _noise(self, y):
        kind, first = self.kind, self.arrays[0]
        scale = np.nan_to_num(abs(y.astype(F64)), posinf=0) if kind in POINTWISE else largest(y)
        if kind not in POINTWISE or kind in ("Add", "Sub"):  # terms may cancel, and their errors stay
            operands = min(largest(first), 8) if first.dtype.kind == "f" else 0
            scale = np.maximum(scale, operands if kind in POINTWISE else max(operands, 0.25))
            scale = scale * (8 if self._may_be_winograd or kind in ROUNDING_OFTEN else 1)
            scale = scale * (1 + (first.size / max(y.size, 1)) ** 0.5 / 8)
        if kind in WITH_BODIES and any(a.dtype == F16 for a in self.arrays):
            return NOISE[F16] * scale / 8
        rough = y.dtype == F64 and kind not in POINTWISE + EXACT_ON_A_GRID  # attributes and constants are float32
        return NOISE[F32 if rough else y.dtype] * scale
