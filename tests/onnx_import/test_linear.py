import numpy as np
import pytest

import fusile
from tests.oracle import assert_same, node_model


def operands(rng, *shapes):
    return {f"x{index}": rng.standard_normal(dims, np.float32) for index, dims in enumerate(shapes)}


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("abc,cbd->da", [(2, 3, 4), (4, 3, 5)]),
        ("ij,kl,jk", [(2, 3), (4, 5), (3, 4)]),
        ("bA", [(2, 3)]),
        ("i,j->ji", [(2,), (3,)]),
        ("i,i", [(4,), (4,)]),
        ("ij,k->", [(2, 3), (4,)]),
        ("ijii,j->ij", [(3, 2, 3, 3), (2,)]),
        ("...ij, ...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("i...j,j->...i", [(2, 3, 4, 5), (5,)]),
        ("ij,jk->ik", [(2, 1), (3, 4)]),
        ("ij,jk->ik", [(2, 0), (0, 4)]),
        (",ij->ij", [(), (1, 3)]),
    ],
)
def test_einsum(target, rng, equation, shapes):
    first = operands(rng, *shapes)
    larger = operands(rng, *([size + 2 * (size > 1) for size in dims] for dims in shapes))
    engine = fusile.compile(node_model("Einsum", first, equation=equation), target)
    for feeds in (first, larger):
        assert_same(engine.run(feeds), [np.asarray(np.einsum(equation, *feeds.values()))])
    assert engine.variants == 1
    assert target == "ref" or engine.host_steps == []


def test_einsum_broadcasts_a_size_that_turns_out_to_be_one(target, rng):
    engine = fusile.compile(node_model("Einsum", operands(rng, (2, 3), (2, 3)), equation="ij,ij->i"), target)
    feeds = operands(rng, (2, 1), (2, 3))
    assert_same(engine.run(feeds), [np.einsum("ij,ij->i", *feeds.values())])


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij->i", "does not fit 2 inputs"),
        ("ijk,ij", "'ijk' do not fit"),
        ("i?,ij", "letters"),
        ("ij,ij->k", "no input has"),
        ("ij,ji", "stands for sizes 3 and 2"),
    ],
)
def test_a_bad_equation_is_explained(rng, equation, message):
    with pytest.raises(fusile.FusileError, match=message):
        fusile.parse_onnx(node_model("Einsum", operands(rng, (2, 3), (2, 3)), symbolic=False, equation=equation))


def test_integer_gemm_takes_fractional_factors(target):
    feeds = {"a": np.int32([[2, 4]]), "b": np.int32([[3], [5]]), "c": np.int32([4])}
    assert fusile.compile(node_model("Gemm", feeds, alpha=0.5, beta=0.25), target).run(feeds)[0].tolist() == [[14]]


def test_the_addend_of_gemm_cannot_enlarge_the_result(rng):
    with pytest.raises(fusile.FusileError, match="cannot be broadcast"):
        fusile.parse_onnx(node_model("Gemm", operands(rng, (1, 3), (3, 4), (2, 4)), symbolic=False))


def test_a_group_that_does_not_exist_is_refused(target, rng):
    feeds = {**operands(rng, (2, 3), (4, 3, 5)), "groups": np.int64([[0], [-1]])}
    with pytest.raises(fusile.FusileError, match="no group -1 among 4"):
        fusile.compile(node_model("GroupedMatMul", feeds, opset=29), target).run(feeds)
