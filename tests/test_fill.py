import numpy as np
import pytest

import fusile
from fusile import Dim, FusileError, Program, Shape, make_op


def fill_program(dtype, dims, stride=None):
    """The value is a literal 3, or else a parameter with this stride."""
    built = Program()
    main = built.main
    value = (
        main.add_literal(np.array([3], dtype))
        if stride is None
        else main.add_parameter("value", Shape(dtype, [1], [stride]))
    )
    main.add_instruction(make_op("fill"), value, main.add_parameter("buffer", Shape(dtype, dims)))
    return built


@pytest.mark.parametrize("stride", [None, 0, 1])
@pytest.mark.parametrize("dtype", ["int64", "float32", "float16", "uint8", "bool"])
def test_fill_leaves_the_callers_buffer_as_it_was(dtype, stride, target):
    buffer, three = np.zeros((3, 4, 4), dtype), np.array([3], dtype)
    feeds = {"buffer": buffer} if stride is None else {"buffer": buffer, "value": three}
    [y] = fusile.compile(fill_program(dtype, [3, 4, 4], stride), target).run(feeds)
    assert (y.dtype, y.shape, y.ravel().tolist()) == (dtype, (3, 4, 4), three.tolist() * 48)
    assert not buffer.any()


def test_fill_into_an_allocation(target):
    built = Program()
    buffer = built.main.add_allocation(Shape("float32", [3, 2], strides=[1, 3]))
    built.main.add_instruction(make_op("fill"), built.main.add_literal(np.float32([0.5])), buffer)
    assert fusile.compile(built, target).run({})[0].tolist() == [[0.5, 0.5]] * 3


def test_unnamed_dimensions_are_independent_and_bounded(target):
    side = Dim(min=4, max=8, optimals=[4, 6, 8])
    engine = fusile.compile(fill_program("int64", [Dim(min=1, max=4), side, side]), target)
    for dims, count in [((2, 6, 6), 72), ((2, 4, 8), 64), ((4, 5, 7), 140)]:
        [y] = engine.run({"buffer": np.zeros(dims, np.int64)})
        assert (y.shape, y.ravel().tolist()) == (dims, [3] * count)
    with pytest.raises(FusileError, match=r"'buffer' has shape \[2, 9, 6\].*axis 1.*range 4\.\.8"):
        engine.run({"buffer": np.zeros((2, 9, 6), np.int64)})
    assert engine.variants == 1 + 3 * 3  # none was added by a call


def test_the_value_has_one_element():
    main = Program().main
    x = main.add_parameter("x", Shape("float32", [2]))
    with pytest.raises(FusileError, match="one element"):
        main.add_instruction(make_op("fill"), x, x)


@pytest.mark.parametrize("size", [fusile.Dim("n"), fusile.Dim(min=1, max=4)])
def test_a_size_that_no_input_gives_is_refused(size):
    built = fusile.Program()
    buffer = built.main.add_allocation(fusile.Shape("float32", [size, 2]))
    built.main.add_instruction(fusile.make_op("fill"), built.main.add_literal(np.float32([3])), buffer)
    for use in (fusile.compile, fusile.Program.evaluate):
        with pytest.raises(fusile.FusileError, match="no input gives the size"):
            use(built)
