import numpy as np
import onnx
import pytest

import fusile
from fusile import FusileError, make_op
from tests.oracle import assert_same, node_model
from tests.programs import program, random_feeds


class Sigmoid(fusile.CustomOp):
    """Writes its allocation and returns it, without declaring that."""

    name = "my_sigmoid"

    def compute_shape(self, inputs):
        if len(inputs) != 2:
            raise ValueError("needs x and a buffer")
        return inputs[1]

    def compute(self, context, shape, inputs):
        x, buffer = inputs
        assert shape.dims == x.shape and x.flags.c_contiguous
        buffer[...] = 1 / (1 + np.exp(-x))
        return buffer


def register(compute, aliases=()):
    class Trial(fusile.CustomOp):
        name = "trial"

        def compute_shape(self, inputs):
            return inputs[0]

        def compute(self, context, shape, inputs):
            return compute(context, *inputs)

        def output_alias(self, inputs):
            return aliases

    fusile.register_op(Trial())


def double_in_place(context, x):
    x *= 2
    return x


fusile.register_op(Sigmoid())


def test_it_runs_between_generated_kernels(target):
    source = program("""
        main(x: f32[4, n]):
            a = my_sigmoid(neg(transpose(x, order=[1, 0])), allocate(shape=f32[n, 4]))
            b = my_sigmoid(mul(a, a), allocate(shape=f32[n, 4]))
            return sub(exp(b), a), b""")
    engine, runs = fusile.compile(source, target), []
    for size in (3, 50, 3):
        x = random_feeds(source, len(runs), n=size)["x"]
        a = 1 / (1 + np.exp(x.T))
        b = 1 / (1 + np.exp(-a * a))
        runs.append((engine.run({"x": x}), [np.exp(b) - a, b]))
    for actual, expected in runs:  # a later call leaves earlier results alone
        assert_same(actual, expected)


def test_a_declared_alias_never_harms_the_caller_or_another_reader(target):
    register(double_in_place, [0])
    source, x = (
        program("main(x: f32[2]):\n t = neg(x)\n return trial(x), add(trial(t), t), abs(trial(neg(t)))"),
        np.float32([1, 2]),
    )
    assert [y.tolist() for y in fusile.compile(source, target).run({"x": x})] == [[2, 4], [-3, -6], [2, 4]]
    assert x.tolist() == [1, 2]


def test_it_is_neither_merged_nor_folded_and_keeps_its_own_arrays(target):
    count = np.zeros(1, np.float32)
    register(lambda context, x: np.add(count, 1, out=count))
    engine = fusile.compile(
        program("main():\n one = literal(f32[1](1))\n return neg(trial(one)), neg(trial(one))"), target
    )
    assert [y.item() for _ in range(2) for y in engine.run({})] == [-1, -2, -3, -4]


def test_an_onnx_node_in_a_domain_of_ones_own(target):
    register(lambda context, x: x * context.attributes["factor"])
    feeds = {"x": np.float32([1, 2])}
    model = node_model("trial", feeds, domain="com.example", factor=3.0)
    model.opset_import.append(onnx.helper.make_opsetid("com.example", 1))
    assert fusile.compile(model, target).run(feeds)[0].tolist() == [3, 6]


def test_compute_shape_runs_in_add_instruction():
    main = program("main(x: f32[2]):\n pass").main
    with pytest.raises(FusileError, match=r"^Error in compute_shape of: my_sigmoid: needs x and a buffer$"):
        main.add_instruction(make_op("my_sigmoid"), main.parameters["x"])


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda context, x: 1 / 0, "division by zero"),
        (lambda context, x: x[:1], r"it returned f32\[1\], but compute_shape promised f32\[2\]"),
        (lambda context, x: x.astype(np.float64), r"it returned f64\[2\]"),
        (lambda context, x: None, "it must return an array"),
        (double_in_place, ".*read-only"),
    ],
)
def test_a_failure_in_compute(compute, message, target):
    register(compute)
    engine = fusile.compile(program("main(x: f32[2]):\n return trial(x)"), target)
    with pytest.raises(FusileError, match=f"^Error in compute of: trial: {message}"):
        engine.run({"x": np.float32([1, 2])})


def test_two_aliases_are_refused_by_compile(target):
    register(double_in_place, [0, 1])
    source = program("main(x: f32[2]):\n return trial(x, x)")
    with pytest.raises(FusileError, match="only supports one output_alias"):
        fusile.compile(source, target)


def test_a_built_in_name_is_refused():
    with pytest.raises(FusileError, match="built-in"):
        fusile.register_op(type("Add", (Sigmoid,), {"name": "add"})())


def test_an_operator_may_return_an_array_that_it_reuses(target):
    kept = np.empty(3, np.float32)
    register(lambda context, x: np.multiply(x, 2, out=kept))
    source = program("main(x: f32[3]):\n a = trial(x)\n b = trial(a)\n return sub(b, a)")
    assert_same(fusile.compile(source, target).run({"x": np.float32([1, 2, 3])}), [np.float32([2, 4, 6])])
