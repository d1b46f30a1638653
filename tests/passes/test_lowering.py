from functools import partial

import numpy as np
import pytest

import fusile
from fusile import Shape, passes
from tests.oracle import assert_same
from tests.programs import assert_rewrites, names, program, random_feeds

EXAMPLE = """
    main(x: f32[2, 3]):
        t = tanh(transpose(x, order=[1, 0]))
        return contiguous(add(t, t))"""
DEVICE = passes.AllocationModel(space="device", offload_copy=True)


def lowered(text, model=None):
    result, model = program(text), model or passes.AllocationModel()
    steps = [
        passes.auto_contiguous,
        partial(passes.lowering, model=model),
        passes.eliminate_contiguous,
        partial(passes.replace_allocate, model=model),
    ]
    passes.run_passes(result.main, steps, validate=True)
    return result


def test_auto_contiguous_makes_every_kernel_read_standard_operands():
    source = program(EXAMPLE)
    passes.auto_contiguous(source.main)
    kernels = [at for at in source.main if at.op.name in ("tanh", "add")]
    assert [shape.standard for at in kernels for shape in (at.shape, *at.input_shapes)] == [True] * 5


def test_lowering_gives_each_kernel_a_buffer_and_views_none():
    assert_rewrites(
        passes.lowering,
        "main(x: f32[n, 2]):\n return reshape(exp(x), dims=[-1])",
        "main(x: f32[n, 2]):\n return reshape(lowered.exp(x, allocate(shape=f32[n, 2])), dims=[-1])",
    )


def test_adjust_allocation_repairs_what_eliminating_a_copy_left_stale(target):
    by_hand, by_pass = lowered(EXAMPLE), lowered(EXAMPLE)
    assert by_hand == by_pass
    assert names(by_hand) == [
        *("parameter", "transpose", "allocate", "lowered.tanh", "allocate", "lowered.add"),
        *("output_parameter", "lowered.contiguous", "return"),
    ]
    assert by_hand.main.results[0].shape.standard
    for at in by_hand.main:
        if at.op.name in ("lowered.tanh", "lowered.add"):
            assert (at.shape.dims, at.shape.strides, at.inputs[-1].shape.strides) == ((3, 2), (1, 3), (2, 1))
            by_hand.main.replace(at.inputs[-1], by_hand.main.add_allocation(Shape("float32", [3, 2], strides=[1, 3])))
    assert by_hand != by_pass
    passes.adjust_allocation(by_pass.main)
    assert by_hand == by_pass
    feeds = random_feeds(by_pass)
    assert_same(fusile.compile(by_pass, target).run(feeds), [2 * np.tanh(feeds["x"].T)])


@pytest.mark.parametrize(("dims", "copies"), [([6, 4], 1), ([3, 2, 2, 2], 0)])
def test_a_copy_stays_only_if_a_reader_needs_it(dims, copies):
    result = lowered(f"""
        main(x: f32[2, 3, 4]):
            flat = reshape(neg(transpose(x, order=[1, 0, 2])), dims={dims})
            return reduce_sum(flat, axes=[0, 1])""")
    assert names(result).count("lowered.contiguous") == copies


def test_only_a_buffer_that_a_result_fills_becomes_an_output_parameter():
    result = lowered(
        "main(x: f32[4]):\n return reshape(exp(x), dims=[2, 2]), slice(neg(x), axes=[0], starts=[0], ends=[2])"
    )
    assert [name for name in names(result) if name in ("allocate", "output_parameter")] == [
        "output_parameter",
        "allocate",
    ]


def test_offload_copy_copies_used_parameters_in_once_and_results_out():
    result = lowered("main(x: f32[2], y: f32[2]):\n return add(x, x)", DEVICE)
    assert result == program("""
        main(x: f32[2], y: f32[2]):
            there = copy_to_device(x, allocate(shape=f32[2], space="device"))
            return copy_from_device(lowered.add(there, there, allocate(shape=f32[2], space="device")))""")
    assert result.evaluate({"x": [1, 2], "y": [0, 0]})[0].tolist() == [2, 4]


def test_without_offload_copy_a_device_writes_into_output_parameters():
    result = lowered("main(x: f32[2]):\n return exp(neg(x))", passes.AllocationModel(space="device"))
    assert names(result) == ["parameter", "allocate", "lowered.neg", "output_parameter", "lowered.exp", "return"]


def test_a_parameters_device_copy_may_be_overwritten():
    result = lowered("main(x: f32[2]):\n return add(x, x)", DEVICE)
    passes.inplace(result.main)
    assert names(result) == ["parameter", "allocate", "copy_to_device", "inplace.add", "copy_from_device", "return"]


def test_producers_write_straight_into_a_concat():
    result = lowered("main(x: f32[n, 4]):\n return concat(concat(exp(x), neg(x), axis=1), x, axis=1)")
    passes.eliminate_concat(result.main)
    kernels = [name for name in names(result) if name.startswith("lowered")]
    assert kernels == ["lowered.exp", "lowered.neg", "lowered.contiguous"]  # the parameter has no producer
    assert "allocate" not in names(result)
    x = random_feeds(result)["x"]
    assert_same(result.evaluate({"x": x}), [np.hstack([np.exp(x), -x, x])])


def test_a_part_that_another_reader_needs_packed_is_copied():
    result = lowered("main(x: f32[2, 4]):\n e = exp(x)\n return concat(e, neg(x), axis=1), abs(reshape(e, dims=[8]))")
    passes.eliminate_concat(result.main)
    assert names(result).count("lowered.contiguous") == 1
