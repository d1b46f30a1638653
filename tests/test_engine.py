import subprocess
import sys

import numpy as np
import pytest

import fusile
from fusile import Dim, FusileError
from fusile.runtime.variants import MAX_VARIANTS
from tests.networks import bert
from tests.oracle import assert_agrees, parse_model
from tests.programs import program

MODEL, FEEDS = bert()


def ones(*dims):
    return np.ones(dims, np.float32)


def test_inputs_and_outputs(target):
    engine = fusile.compile(MODEL, target)
    assert [(name, str(shape)) for name, shape in (*engine.inputs, *engine.outputs)] == [
        ("ids", "i64[batch, sequence]"),
        ("mask", "i64[batch, sequence]"),
        ("y", "f32[batch, sequence, 24]"),
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda feeds: {"ids": feeds["ids"]}, "missing input 'mask'"),
        (lambda feeds: {**feeds, "masks": 1}, "unknown input 'masks'"),
        (lambda feeds: {**feeds, "ids": np.int32(feeds["ids"])}, "'ids' has type int32, but the model takes int64"),
        (lambda feeds: {**feeds, "ids": feeds["ids"][0]}, r"'ids' has shape \[5\], but the model takes i64\[batch"),
        (lambda feeds: {**feeds, "mask": feeds["mask"][:, :4]}, r"Add node 'scores'.*'mask' is \[2, 4\]"),
        (
            lambda feeds: {**feeds, "ids": feeds["ids"] * 0 + 50},
            "Gather node 'words': index 50 is outside.*input 'ids'",
        ),
        (lambda feeds: {**feeds, "ids": feeds["ids"] * 0 - 2**62}, "is outside axis 0, which has size 50"),
        (lambda feeds: FEEDS(1, 65), "Add node 'embedded': the sizes 64 and 65"),
        (lambda feeds: list(feeds.values()), "Inputs are a dict"),
    ],
)
def test_a_bad_call_names_its_cause_and_leaves_the_engine_whole(change, message, target):
    engine, feeds = fusile.compile(MODEL, target), FEEDS(2, 5)
    [before] = engine.run(feeds)
    with pytest.raises(FusileError, match=message):
        engine.run(change(feeds))
    np.testing.assert_array_equal(engine.run(feeds)[0], before)
    assert engine.variants == 1


def test_one_error_lists_all_missing_operators():
    model = parse_model("g (float[2] x) => (float[2] y) { a = Foo(x)\n b = my.Bar(a)\n y = Foo(b) }")
    with pytest.raises(FusileError, match=r"lacks: Foo, my\.Bar\.$"):
        fusile.compile(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "tpu"}, "no target 'tpu'"),
        ({"threads": 0}, "threads"),
        ({"shapes": {"bach": 1}}, r"dimensions \['batch', 'sequence'\]"),
        ({"shapes": {"ids": [1]}}, "cannot have the dimensions"),
        ({"outputs": ["nowhere"]}, "no tensor called 'nowhere'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(FusileError, match=message):
        fusile.compile(MODEL, **options)


@pytest.mark.parametrize("shapes", [{"batch": 1, "sequence": Dim(min=2, max=8)}, {"ids": [1, Dim(min=2, max=8)]}])
def test_shapes_fix_and_bound_dimensions(shapes, target):
    engine = fusile.compile(MODEL, target, shapes=shapes)
    assert engine.run(FEEDS(1, 8))[0].shape == (1, 8, 24)
    for sizes, message in [((2, 8), "must be 1"), ((1, 9), r"range 2\.\.8")]:
        with pytest.raises(FusileError, match=message):
            engine.run(FEEDS(*sizes))


def test_any_tensor_can_be_an_output(target):
    weights, dims = fusile.compile(MODEL, target, outputs=["weights", "dims"]).run(FEEDS(2, 5))
    np.testing.assert_allclose(weights.sum(-1), ones(2, 3, 5), rtol=1e-6)
    assert dims.tolist() == [2, 5]


def test_a_broken_guess_costs_one_variant_for_all_sizes_of_its_kind(target):
    model = parse_model("g (float[a, b] x, float[c, b] y) => (float[a, b] z) { z = Add(x, y) }")
    calls = [{"x": ones(rows, 3 + rows), "y": ones(other, 3 + rows)} for rows in (2, 5, 7) for other in (rows, 1)]
    assert assert_agrees(model, target, *calls).variants == 2


def test_unnamed_dimensions_of_a_built_program_may_broadcast_but_named_ones_must_agree(target):
    source = program("main(x: f32[n], y: f32[m], z: f32[n]):\n return add(x, y)")
    engine = fusile.compile(source, target)
    assert engine.run({"x": ones(3), "y": ones(1), "z": ones(3)})[0].tolist() == [2, 2, 2]
    with pytest.raises(FusileError, match="'z' has size 2"):
        engine.run({"x": ones(3), "y": ones(3), "z": ones(2)})


def test_the_variants_are_a_bounded_set():
    engine = fusile.compile(
        parse_model("g (float[2] x, int64[n] axes) => (float[] y) { y = Unsqueeze(x, axes) }"), "ref"
    )
    for count in [*range(1, MAX_VARIANTS + 2), MAX_VARIANTS, 1]:
        assert engine.run({"x": ones(2), "axes": np.arange(count)})[0].ndim == count + 1
    assert engine.variants == MAX_VARIANTS + 2  # the first was dropped and made again


def test_results_are_the_callers_own(target):
    source = program("main(x: f32[2]):\n e = exp(x)\n return x, literal(f32[2](1, 2)), e, e, reverse(e, axes=[0])")
    engine, x = fusile.compile(source, target), np.zeros(2, np.float32)
    arrays = [x, *engine.run({"x": x}), *engine.run({"x": x})]
    assert all(array.flags.writeable and array.flags.c_contiguous for array in arrays)
    assert not any(np.shares_memory(a, b) for at, a in enumerate(arrays) for b in arrays[:at])


def test_onnx_and_llvm_are_imported_only_on_need():
    script = "import sys, fusile; assert not {'onnx', 'llvmlite'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
