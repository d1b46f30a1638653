import ml_dtypes
import numpy as np
import pytest

import fusile
from fusile import Dim, FusileError, Program, Shape, make_op
from fusile.targets import Options, cpu
from tests.networks import NETWORKS
from tests.programs import program


def test_the_text_form():
    text = """\
n = Dim('n', min=1, max=4)

main(x: f32[n, 3]):
    v0 = transpose(x, order=[1, 0])  # f32[3, n].strided(1, 3)
    v1 = literal(f32[1](0.1))
    v2 = mul(v0, v1)  # f32[3, n].strided(1, 3)
    return v2, x
"""
    assert str(program(text)) == text


@pytest.mark.parametrize("network", NETWORKS)
def test_every_stage_prints_and_parses(network):
    def check(name, module):
        assert program(Program(module).to_text()).main == module, name

    main = fusile.parse_onnx(NETWORKS[network]().model).main
    check("import", main)
    fusile.passes.run_passes(main, cpu.Target(Options()).passes(), validate=True, observe=check)


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint64", "float16", "float32", "float64", ml_dtypes.bfloat16, "complex64"]
)
@pytest.mark.parametrize("count", [0, 1, 6, 40])
def test_literals_keep_their_bits(dtype, count):
    values = np.resize([0.1, -0.0, np.inf, np.nan, 1e-40, 3], count)
    with np.errstate(all="ignore"):
        data = values.astype(dtype)
    built = Program()
    built.main.add_literal(data)
    assert program(built.to_text()) == built


def test_odd_names_stay_text():
    built = Program()
    odd = ["in:0", "lambda", "v0", "a\nb", "'); import os #", "\x1b[31m", "é"]
    values = [built.main.add_parameter(name, Shape("int32", [Dim(name)])) for name in odd]
    built.main.add_instruction(make_op("concat"), *values)
    assert "\x1b" not in str(built)
    assert program(built.to_text()) == built


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("main(x: f32[2]):\n return neg(y)", "Line 2.*'y' is not defined"),
        ("main(x: f32[2]):\n return neg(x", "Line 2"),
        ("main(x: f99[2]):\n return x", "not an element type"),
        ("main(x: f32[2]):\n return __import__('os')", "makes no sense"),
        ("main():\n return literal(f32[99](...))", "left out"),
        ("other(x: f32[2]):\n return x", "no module called 'main'"),
    ],
)
def test_bad_text_is_refused(text, message):
    with pytest.raises(FusileError, match=message):
        program(text)
