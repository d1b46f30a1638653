"""Arithmetic on shapes becomes symbolic sizes wherever that is exact, and is read during the run otherwise."""

import numpy as np
import pytest

import fusile
from tests.oracle import assert_agrees, parse_model


def sized_by(steps):
    """A model whose result has `length` elements. The steps compute that from `n`, or from `f`, which is a float."""
    integers = {f"i{n}": np.int64([n]) for n in (1, 2, 3, 7)}
    floats = {"half": 0.5, "tenth": 0.1, "f1": 1, "f3": 3, "f7": 7, "f41": 41}
    return parse_model(
        f"""g (float[N] x) => (y) {{
            n = Shape(x)
            f = Cast<to=1>(n)
            {steps}
            y = ConstantOfShape(length)
        }}""",
        weights=integers | {name: np.float32([value]) for name, value in floats.items()},
    )


def size_reads(model):
    return sum(instruction.op.name == "read_size" for instruction in fusile.parse_onnx(model).main)


@pytest.mark.parametrize(
    ("steps", "reads"),
    [
        ("a = Sub(n, i3) b = Div(a, i2) length = Add(b, i1)", 0),
        ("a = Sub(n, i7) b = Mod<fmod=1>(a, i3) length = Add(b, i2)", 0),
        ("a = Concat<axis=0>(n, i7) length = ReduceMax(a)", 0),
        ("a = Mul(f, half) b = Floor(a) length = Cast<to=7>(b)", 0),
        ("a = Div(f, f7) b = Ceil(a) c = Mul(b, f7) length = Cast<to=7>(c)", 0),
        ("a = Sub(f, f3) b = Div(a, f7) c = Add(b, f1) d = Cast<to=7>(c) length = Mul(d, n)", 0),
        ("a = Concat<axis=0>(f, f) b = Div(a, f3) c = Cast<to=11>(b) length = Cast<to=7>(c)", 0),
        ("a = Mul(f, tenth) length = Cast<to=7>(a)", 1),
        ("a = Div(f1, f41) b = Mul(f, a) length = Cast<to=7>(b)", 1),  # at 41 this is 0.99999994
        ("a = Sqrt(f) length = Cast<to=7>(a)", 1),
    ],
)
def test_sizes_are_read_only_where_arithmetic_is_inexact(steps, reads):
    model = sized_by(steps)
    calls = ({"x": np.zeros(n, np.float32)} for n in (*range(15), 30, 41, 82))
    assert assert_agrees(model, "ref", *calls).variants == 1
    assert size_reads(model) == reads


def test_a_size_too_large_for_a_float_is_rounded_as_written():
    model = sized_by("a = Cast<to=7>(f) b = Sub(a, n) length = Add(b, i3)")
    engine = fusile.compile(model, "ref")
    for n, length in [(5, 3), (2**24 + 1, 2)]:
        assert engine.run({"x": np.broadcast_to(np.float32(0), n)})[0].shape == (length,)


def test_pytorch_expand_to_a_difference_reads_no_size(target):
    model = sized_by("a = Sub(n, i1) b = Neg(i1) same = Equal(a, b) length = Where(same, i1, a)")
    assert size_reads(model) == 0
    assert_agrees(model, target, *({"x": np.zeros(n, np.float32)} for n in (4, 1, 0)))


def test_an_integer_that_overflows_wraps():
    model = parse_model("""g (float[N] x) => (y) <int64[1] large = {4294967299}> {
        n = Shape(x)
        both = Concat<axis=0>(n, large)
        narrow = Cast<to=6>(both)
        y = Cast<to=7>(narrow)
    }""")
    assert_agrees(model, "ref", {"x": np.zeros(2, np.float32)})


def test_one_mask_is_counted_once(target):
    model = parse_model("g (bool[A, B] x) => (y) { a = NonZero(x) b = NonZero(x) y = Add(a, b) }")
    assert size_reads(model) == 1
    assert_agrees(model, target, {"x": np.eye(3, dtype=bool)})


def test_nonzero_of_ones_is_a_range(target):
    model = parse_model("""g (float[A, B] x) => (y) {
        shape = Shape(x)
        ones = ConstantOfShape<value=int64[1] {1}>(shape)
        y = NonZero(ones)
    }""")
    assert size_reads(model) == 0
    assert_agrees(model, target, {"x": np.zeros((2, 3), np.float32)})
