import ml_dtypes
import numpy as np
import pytest

import fusile
from fusile import Program, make_op, passes
from tests.programs import names


def applied(name, *operands):
    built = Program()
    built.main.add_instruction(make_op(name), *map(built.main.add_literal, operands))
    return built


def full(values, dtype=np.float32):
    return np.broadcast_to(np.array(values, dtype), 9).reshape(1, 3, 3)


def test_quantize_rounds_half_to_even_saturates_and_defaults_to_uint8(target):
    source = applied("quantizelinear", full([-300, 200, 129, 1, 2, 3, 500, 1000, 50]), full(2))
    for [y] in (source.evaluate(), fusile.compile(source, target).run({})):
        assert (y.dtype, y.shape, y.ravel().tolist()) == (np.uint8, (1, 3, 3), [0, 100, 64, 0, 1, 2, 250, 255, 25])


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.int32])
def test_dequantize_takes_any_number_type(dtype, target):
    x = [0, 1, 2, 5, 10, 50, 100, 150, 250]
    [y] = fusile.compile(applied("dequantizelinear", full(x, dtype), full(2), full(0, dtype)), target).run({})
    assert (y.dtype, y.ravel().tolist()) == (np.float32, [2 * value for value in x])


def test_the_clip_that_rewrite_quantization_makes_has_scalar_bounds():
    source = applied("quantizelinear", full(1), full(2), full(3, np.int8))
    passes.rewrite_quantization(source.main)
    [clip] = [at for at in source.main if at.op.name == "clip"]
    assert [(bound.shape.scalar, bound.op.data.item()) for bound in clip.inputs[1:]] == [(True, -128), (True, 127)]


@pytest.mark.parametrize("scale_type", ["float16", "float32", "float64"])
@pytest.mark.parametrize("stored", ["uint8", "int8", "int16", "int32", "float32"])
def test_rewriting_gives_identical_results(stored, scale_type, target, rng):
    built = Program()
    x = built.main.add_parameter("x", fusile.Shape(scale_type, [3, 200]))
    scale = built.main.add_literal(np.array([[0.5], [0.013], [7]], scale_type))
    zero = built.main.add_literal(np.array([[0], [100], [3]], stored))
    steps = built.main.add_instruction(make_op("quantizelinear"), x, scale, zero)
    built.main.add_return([steps, built.main.add_instruction(make_op("dequantizelinear"), steps, scale, zero)])
    values = np.r_[np.arange(-50, 50) / 4, rng.standard_normal(98) * 300, np.inf, -np.inf]
    feeds = {"x": np.tile(values, (3, 1)).astype(scale_type)}
    expected, engine = built.evaluate(feeds), fusile.compile(built, target)
    passes.rewrite_quantization(built.main)
    assert not any("quantize" in name for name in names(built))
    assert target == "ref" or engine.host_steps == []
    for results in (built.evaluate(feeds), engine.run(feeds)):
        for actual, wanted in zip(results, expected, strict=True):
            np.testing.assert_array_equal(actual, wanted, strict=True)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"])
def test_a_round_trip_through_eight_bit_floats_is_exact_in_a_kernel(name, rng):
    grid = np.arange(256, dtype=np.uint8).view(dtype := getattr(ml_dtypes, name)).astype(np.float32)
    grid = np.sort(grid[np.isfinite(grid)])
    ties = (grid[1:] + grid[:-1]) / 2
    steps = np.r_[grid, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), -1e-30, 1e30, -np.inf, np.nan]
    built, x = Program(), np.float32(np.r_[steps / 4, rng.standard_normal(100)])
    scale, zero = map(built.main.add_literal, (np.float32(0.25), np.zeros((), dtype)))
    source = built.main.add_parameter("x", fusile.Shape("float32", x.shape))
    levels = built.main.add_instruction(make_op("quantizelinear"), source, scale, zero)
    built.main.add_instruction(make_op("dequantizelinear"), levels, scale, zero)
    [actual], [expected] = (engine := fusile.compile(built)).run({"x": x}), built.evaluate({"x": x})
    np.testing.assert_array_equal(actual, expected)
    assert np.array_equal(*(np.signbit(y[y == 0]) for y in (actual, expected))) and engine.host_steps == []
