import copy
import pickle

import numpy as np
import pytest

import fusile
from fusile import FusileError, Program, Shape, make_op
from fusile.ir.validate import validate
from tests.programs import names, program


def scaled(values):
    result = Program()
    x = result.main.add_parameter("x", Shape("float32", [fusile.Dim(min=1, max=4), 2]))
    result.main.add_instruction(make_op("mul"), x, result.main.add_literal(np.float32(values)))
    return result


def test_without_a_return_the_last_instruction_is_the_result(target):
    [y] = fusile.compile(scaled([2, 3]), target).run({"x": np.float32([[1, 2]])})
    assert y.tolist() == [[2, 6]]


def test_equality_compares_literals_by_value():
    assert scaled([2, np.nan]) == scaled([2, np.nan])
    assert scaled([2, 3]) != scaled([2, 4])
    assert scaled([2, 0.0]) != scaled([2, -0.0])


def test_equality_sees_attributes_operands_and_results():
    text = "main(x: f32[2, 2], y: f32[2, 2]):\n a = sub(x, y)\n b = softmax(a, axis=0)\n return b"
    assert program(text) == program(text.replace(" a ", " c ").replace("(a", "(c"))
    for old, new in [("x, y)", "y, x)"), ("axis=0", "axis=1"), ("return b", "return a")]:
        assert program(text) != program(text.replace(old, new))


def test_a_literal_is_a_snapshot():
    data, built = np.float32([1, 2]), Program()
    built.main.add_literal(data)
    data[0] = 9
    assert built.evaluate()[0].tolist() == [1, 2]


def test_replace_moves_the_new_instruction_up_and_updates_strides():
    built = program("main(x: f32[2, 2]):\n return exp(neg(x))")
    x, negated, result, _ = built.main
    built.main.replace(negated, built.main.add_instruction(make_op("transpose", order=[1, 0]), x))
    validate(built.main)
    assert names(built) == ["parameter", "transpose", "exp", "return"]
    assert result.shape.strides == (1, 2)


def test_replace_with_a_reader_of_the_old_instruction():
    built = program("main(x: f32[2]):\n return exp(neg(x))")
    negated = list(built.main)[1]
    built.main.replace(negated, built.main.add_instruction(make_op("abs"), negated))
    assert built == program("main(x: f32[2]):\n return exp(abs(neg(x)))")


def test_replace_of_the_implicit_result():
    built = program("main(x: f32[2]):\n a = neg(x)\n b = exp(a)")
    x, _, last = built.main
    built.main.replace(last, x)
    assert built.evaluate({"x": np.float32([1, 2])})[0].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda main, x: make_op("nonsense"), "no operator 'nonsense'"),
        (lambda main, x: make_op("softmax", axes=1), "unexpected keyword argument 'axes'"),
        (lambda main, x: main.add_instruction("add", x, x), "make_op"),
        (lambda main, x: main.add_instruction(make_op("add"), x), "takes 2 operands, not 1"),
        (lambda main, x: main.add_instruction(make_op("matmul"), x), "cannot take 1 operands"),
        (lambda main, x: main.add_instruction(make_op("matmul"), x, x), "3 columns cannot multiply one of 2 rows"),
        (lambda main, x: main.add_instruction(make_op("softmax", axis=2), x), "axis 2 is outside"),
        (
            lambda main, x: main.add_instruction(make_op("transpose", order=1), x),
            "'transpose': the attribute 'order' cannot be 1",
        ),
        (lambda main, x: main.add_instruction(make_op("add"), x, main.add_literal(1)), "float32 and int64"),
        (lambda main, x: main.add_instruction(make_op("reshape", dims=[4, -1]), x), "6 elements"),
        (lambda main, x: Program().main.add_instruction(make_op("neg"), x), "not an instruction of this module"),
        (lambda main, x: main.add_parameter("x", x.shape), "already"),
        (lambda main, x: main.replace(x, main.add_literal(np.float32([1]))), "cannot replace"),
        (lambda main, x: fusile.compile(Program()), "empty"),
    ],
)
def test_mistakes_get_an_error_that_names_the_cause(mistake, message):
    main = Program().main
    with pytest.raises(FusileError, match=message):
        mistake(main, main.add_parameter("x", Shape("float32", [2, 3])))


def test_a_copy_takes_its_arguments_in_the_same_order_after_a_parameter_has_moved():
    main = program("main(a: f32[1], b: f32[1]):\n return sub(a, b)").main
    main.move(main.parameters["b"], before=main.parameters["a"])
    assert list(main.copy().parameters) == ["a", "b"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda program: pickle.loads(pickle.dumps(program))])
def test_a_program_longer_than_pythons_stack_is_copied_and_pickled(duplicate):
    program = fusile.Program()
    x = y = program.main.add_parameter("x", fusile.Shape("float32", [fusile.Dim("n")]))
    for _ in range(1100):
        y = program.main.add_instruction(fusile.make_op("add"), y, x)
    fusile.passes.fuse(program.main)
    twin = duplicate(program)
    assert twin == program and twin.evaluate({"x": [1, 2]})[0].tolist() == [1101, 2202]
