"""Arithmetic, activations and casts, where the onnx suite's few ordinary values do not reach."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import fusile
from tests.oracle import assert_agrees, assert_same, node_model, parse_model

MAGNITUDES = [0, 1e-30, 1e-7, 1e-3, 0.1, 0.3, 0.42, 0.5, 0.7, 0.9999, 1, 1.0001, 2.4, 2.5, 9, 30, 89, 700, 1e30, np.inf]
EDGES = [*MAGNITUDES, *(-size for size in MAGNITUDES), np.nan]


def run(target, kind, *operands, opset=29, **attributes):
    feeds = {f"x{index}": operand for index, operand in enumerate(operands)}
    return fusile.compile(node_model(kind, feeds, opset=opset, **attributes), target).run(feeds)[0]


def code(dtype):
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


FUNCTIONS = {
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "Cosh": np.cosh,
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Expm1": np.expm1,
    "Log1p": np.log1p,
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "Sign": np.sign,
    "Sinh": np.sinh,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Tan": np.tan,
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", FUNCTIONS)
def test_function_keeps_its_relative_accuracy_at_all_magnitudes(target, kind, dtype):
    x = np.array(EDGES, dtype)
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[kind](x.astype(np.float64)).astype(dtype)
    limits = np.finfo(dtype)  # a kernel may flush a denormal step to zero
    np.testing.assert_allclose(run(target, kind, x), expected, rtol=8 * limits.eps, atol=100 * limits.tiny)


def test_a_chain_of_activations_needs_one_variant_and_no_host_step(target, rng):
    model = parse_model(
        """g (float[n, 3] x) => (float[n, 3] y) {
            a = PRelu(x, slope)  b = HardSwish(a)  c = Selu(b)  d = Softplus(c)  e = Atan(d)
            f = Celu<alpha = 0.5>(e)  h = Shrink<bias = 0.1>(f)  i = Softsign(h)  y = Mish(i)
        }""",
        weights={"slope": np.float32([0.1, -2, 3])},
    )
    engine = assert_agrees(model, target, *({"x": rng.standard_normal((n, 3), np.float32)} for n in (5, 1, 0, 40)))
    assert engine.variants == 1
    assert target == "ref" or engine.host_steps == []


@pytest.mark.parametrize("kind", ["LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
def test_rows_are_flattened_before_opset_13(target, rng, kind, opset):
    calls = [{"x": rng.standard_normal(dims, np.float32).round() * 50} for dims in [(2, 3, 4), (3, 9, 2)]]
    assert assert_agrees(node_model(kind, calls[0], opset=opset, axis=1), target, *calls).variants == 1


def test_integer_power_is_exact(target):
    base, exponent = np.int64([3, -7, 0, 2, -1, -1, 1, 2]), np.int64([39, 21, 0, 64, -3, -4, -9, -1])
    assert run(target, "Pow", base, exponent).tolist() == [3**39, -(7**21), 1, 0, -1, 1, 1, 0]


def test_a_wide_exponent_is_not_rounded_to_the_type_of_the_base(target):
    assert run(target, "Pow", np.float16([-1]), np.int32([2049])).tolist() == [-1]


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.float32])
def test_modulo_has_the_sign_of_the_divisor(target, dtype):
    a, b = np.array([[-128], [-7], [-6], [0], [7], [127]], dtype), np.array([-128, -3, -1, 3, 127], dtype)
    actual = run(target, "Mod", a, b)
    assert_same(actual, a % b, 0)
    np.testing.assert_array_equal(np.signbit(actual), np.signbit(a % b))


def test_modulo_of_a_size_is_a_size():
    model = parse_model(
        """g (float[n] x) => (float[m] y) {
            size = Shape(x)  minus = Neg(size)  padding = Mod(minus, seven)  y = ConstantOfShape(padding)
        }""",
        weights={"seven": np.int64(7)},
    )
    assert not any(instruction.op.binds for instruction in fusile.parse_onnx(model).main)
    assert_agrees(model, "ref", *({"x": np.zeros(n, np.float32)} for n in (3, 7, 8)))


@pytest.mark.parametrize("dtype", [np.int8, np.int64])
def test_a_shift_out_of_range_leaves_only_the_sign(target, dtype):
    x, count = np.array([[-5], [5]], dtype), np.array([1, 64, -1], dtype)
    assert run(target, "BitShift", x, count, direction="RIGHT").tolist() == [[-3, -1, -1], [2, 0, 0]]
    assert run(target, "BitShift", x, count, direction="LEFT").tolist() == [[-10, 0, 0], [10, 0, 0]]


def test_numbers_survive_a_trip_through_text(target):
    x = np.float32([0.1, -3, 1e-7, np.inf, -np.inf, np.nan])
    text = run(target, "Cast", x, to=onnx.TensorProto.STRING)
    assert text.tolist() == ["0.1", "-3", "0.0000001", "INF", "-INF", "NaN"]
    assert_same(run(target, "Cast", text, to=code(np.float32)), x, 0)
    text = np.array([str(2**62 + 1), "100.5", "-1E2"], object)
    assert run(target, "Cast", text, to=code(np.int64)).tolist() == [2**62 + 1, 100, -100]


def test_every_type_casts_to_every_other():
    codes = set(onnx.helper.get_all_tensor_dtypes()) - {code(np.complex64), code(np.complex128)}
    for source in codes:
        ones = run("ref", "Cast", np.ones(2, np.float32), to=source)
        for to in codes:
            cast = run("ref", "Cast", ones, to=to)
            assert (code(cast.dtype), [float(one) for one in cast]) == (to, [1, 1])


@pytest.mark.parametrize(
    ("round_mode", "saturate", "expected"),
    [
        ("up", 1, [2.0**-127, 1, 2, 2, 2.0**127, np.nan]),
        ("down", 1, [2.0**-127, 1, 1, 1, 2.0**127, np.nan]),
        ("nearest", 0, [np.nan, 1, 1, 2, np.nan, np.nan]),
    ],
)
def test_cast_to_a_power_of_two(target, round_mode, saturate, expected):
    x, to = np.float32([0, 1, 1.25, 1.5, np.inf, np.nan]), code(ml_dtypes.float8_e8m0fnu)
    actual = run(target, "Cast", x, to=to, round_mode=round_mode, saturate=saturate)
    np.testing.assert_array_equal(actual.astype(np.float64), expected)


def test_range_counts_a_span_that_overflows_its_type(target):
    assert run(target, "Range", *map(np.array, np.int16([-30000, 30000, 25000]))).tolist() == [-30000, -5000, 20000]


@pytest.mark.parametrize(
    ("kind", "x", "attributes", "message"),
    [
        ("Cast", np.array(["one"], object), {"to": 1}, "'one' is not a number"),
        ("BitCast", np.float32([1]), {"to": 7}, "bits of float32 do not fit int64"),
        ("Gelu", np.float32([1]), {"approximate": "fast"}, "not 'fast'"),
        ("EyeLike", np.float32([1]), {}, "takes a matrix"),
    ],
)
def test_errors_name_the_cause(target, kind, x, attributes, message):
    with pytest.raises(fusile.FusileError, match=f"{kind} node.*{message}"):
        run(target, kind, x, **attributes)
