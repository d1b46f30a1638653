"""The last vector of a row stores only its own lanes, also where it is narrowed on its way to memory."""

import re

import numpy as np
import pytest

from fusile.ir.dtypes import as_dtype
from fusile.ir.shape import Shape
from fusile.ops.pointwise import Convert
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.jit import assembly
from fusile.targets.cpu.kernels.writing import write_kernel
from tests.oracle import assert_agrees, parse_model
from tests.programs import program

AVX512 = Isa("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f,+avx512bw,+avx512vl", 64, 32)
NARROWINGS = [("f32", "u8"), ("f32", "i16"), ("f32", "bf16"), ("i64", "i32"), ("i64", "i8"), ("i16", "u8")]
ONE_LANE_OVER = (3, 5, 9, 17, 33, 49)


@pytest.mark.parametrize(("wide", "narrow"), NARROWINGS)
def test_a_narrowed_row_leaves_its_neighbours_alone(compiled_once, wide, narrow, rng):
    """The parts are written straight into the whole, the right one first."""
    parameters = ", ".join(f"a{n}: {wide}[3, {n}], b{n}: {wide}[3, {n}]" for n in ONE_LANE_OVER)
    rights = "".join(f"\n right{n} = convert(b{n}, dtype=dtype.{narrow})" for n in ONE_LANE_OVER)
    wholes = ", ".join(f"concat(convert(a{n}, dtype=dtype.{narrow}), right{n}, axis=1)" for n in ONE_LANE_OVER)
    source = program(f"main({parameters}):{rights}\n return {wholes}")
    feeds = {name: rng.integers(1, 100, shape.dims).astype(shape.dtype) for name, shape in source.inputs}
    for actual, expected in zip(compiled_once(source).run(feeds), source.evaluate(feeds), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("length", [5, 9, 17])
def test_a_quantized_row_leaves_its_neighbours_alone(target, length, rng):
    model = parse_model(f"""g (float[2, {length}] a, float[2, {length}] b) => (uint8[2, {2 * length}] y)
        <float scale = {{0.5}}, uint8 zero = {{3}}>
        {{ q = QuantizeLinear(b, scale, zero)\n p = QuantizeLinear(a, scale, zero)\n y = Concat<axis = 1>(p, q) }}""")
    assert_agrees(model, target, {name: rng.integers(1, 99, (2, length)).astype(np.float32) for name in "ab"})


@pytest.mark.parametrize("length", [9, 17, 33])
@pytest.mark.parametrize(("wide", "narrow"), [("float32", "uint8"), ("int32", "int16"), ("int64", "int32")])
def test_on_avx512_the_store_of_one_narrowed_lane_keeps_its_mask(wide, narrow, length):
    """Where LLVM drops the mask, it stores the lane at its former width. This needs no such processor."""
    result, x = Shape(as_dtype(narrow), (2, length), (2 * length, 1)), Shape(as_dtype(wide), (2, length))
    text = assembly(write_kernel(Convert(result.dtype), result, (x,), AVX512).code, AVX512)
    assert re.search(r"\) \{%k\d\}$", text, re.MULTILINE)
