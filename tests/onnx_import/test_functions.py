"""Model-local functions."""

import numpy as np
import onnx
import pytest

import fusile
from tests.oracle import assert_same, parse_model

X = np.float32([[-2, 1], [3, -4]])


def with_functions(nodes, *functions, outputs="y"):
    """A function may be a pair of its text and its header's other entries."""
    text = f"g (float[n, 2] x) => ({outputs}) {{ {nodes} }}"
    for function in functions:
        body, header = (function, 'opset_import: ["" : 21]') if isinstance(function, str) else function
        text += f'\n<domain: "local", {header}>\n{body}'
    return parse_model(text)


def run(model, target):
    return fusile.compile(model, target).run({"x": X})


LEAKY = "Leaky <slope: float = 0.5> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }"


def test_attributes_and_their_defaults(target):
    model = with_functions(
        "y = local.Leaky(x)  z = local.Leaky <slope = 2.0> (x)  w = local.Bare(x)",
        LEAKY,
        "Bare <slope> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }",
        outputs="y, z, w",
    )
    assert_same(run(model, target), [np.where(X < 0, X * np.float32(slope), X) for slope in (0.5, 2, 0.01)])


def test_an_attribute_passes_through_calls_and_branches(target):
    outer = """Outer <k> (a) => (b) {
        total = ReduceSum <keepdims = 0> (a)
        c = Cast <to = 9> (total)
        b = If(c) <
            then_branch = p () => (t) { t = local.Leaky <slope: float = @k> (a) },
            else_branch = q () => (e) { e = Neg(a) }
        >
    }"""
    model = with_functions("h = local.Outer <k = 3.0> (x)  y = local.Outer(h)", outer, LEAKY)
    assert_same(run(model, target), [np.where(X < 0, X * 1.5, X)])


def test_overloads(target):
    overloads = [(f"F (a) => (b) {{ b = {kind}(a) }}", f'overload: "{kind}"') for kind in ("Neg", "Abs")]
    model = with_functions("y = local.F:Neg(x)  z = local.F:Abs(x)", *overloads, outputs="y, z")
    assert_same(run(model, target), [-X, abs(X)])


def test_inputs_and_outputs_may_be_left_out(target):
    function = "F (a, low, high) => (unused, b) { unused = Transpose <perm = [5]> (a)  b = Clip(a, low, high) }"
    model = with_functions('one = Constant <value_float = 1.0> ()  "", y = local.F(x, "", one)', function)
    assert_same(run(model, target), [np.minimum(X, 1)])


def test_a_function_has_its_own_opset(target):
    function = "F (a) => (b) { wide = Unsqueeze <axes = [0]> (a)  b = Softmax(wide) }", 'opset_import: ["" : 11]'
    assert_same(run(with_functions("y = local.F(x)", function), target), [np.exp(X[None]) / np.exp(X).sum()])


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        (["F (a) => (b) { b = local.F(a) }"], "local.F is recursive"),
        (["F (a) => (b) { b = local.G(a) }", "G (a) => (b) { b = local.F(a) }"], "local.F is recursive"),
        (["F (a) => (b) { b = local.Absent(a) }"], "lacks: local.Absent"),
        (["F (a) => (b) { b = Add(a, x) }"], "F node 'y': Add node 'b': .* 'x'"),
        (["F () => (b) { b = Constant <value_int = 1> () }"], "takes 0 inputs, not 1"),
    ],
)
def test_bad_functions(functions, message):
    with pytest.raises(fusile.FusileError, match=message):
        fusile.parse_onnx(with_functions("y = local.F(x)", *functions))


def test_an_old_onnx_package_lends_no_outdated_body(monkeypatch):
    """HammingWindow changed in opset 29."""
    monkeypatch.setattr(onnx.defs, "onnx_opset_version", lambda: 24)
    text = "g () => (y) { n = Constant <value_int = 4> ()  y = HammingWindow(n) }"
    assert fusile.compile(parse_model(text, opset=24), "ref").run()[0].shape == (4,)
    with pytest.raises(fusile.FusileError, match=r"lacks: HammingWindow\. A newer onnx package"):
        fusile.compile(parse_model(text, opset=29), "ref")
