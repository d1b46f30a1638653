from functools import partial

import numpy as np
import pytest

import fusile
from fusile.passes import lower_precision
from tests.networks import NETWORKS
from tests.programs import assert_leaves_alone, program, random_feeds

TO_HALF = partial(lower_precision, dtype="float16")


def lowered(text):
    source = program(text)
    fusile.passes.run_passes(source.main, [TO_HALF], validate=True)
    return source


def test_a_value_is_stored_narrow_and_its_other_readers_widen_it():
    assert lowered("""
        main(x: f32[4, 4]):
            a = relu(x)
            return add(matmul(transpose(a, order=[1, 0]), a), a)""") == program("""
        main(x: f32[4, 4]):
            a = convert(relu(x), dtype=dtype.f16)
            product = matmul(transpose(a, order=[1, 0]), a)
            return add(convert(product, dtype=dtype.f32), convert(a, dtype=dtype.f32))""")


def test_masks_and_norms_keep_their_range():
    source = lowered("""
        main(x: f32[3, 3]):
            scores = matmul(x, x)
            large = mul(scores, literal(f32[()](1e6)))
            masked = softmax(add(scores, literal(f32[()](-3.4e38))))
            return matmul(masked, x), reduce_sum(mul(large, large), axes=[1])""")
    assert all(np.isfinite(result).all() for result in source.evaluate(random_feeds(source)))


@pytest.mark.parametrize(
    "text",
    [
        "main(x: f32[4, 1], y: f32[1, 4]):\n return matmul(x, y)",
        "main(x: f32[4, 2]):\n return matmul(x, literal(f32[2, 1](1e6, 1)))",
        "main(x: f64[4, 4]):\n return matmul(x, x)",
        "main(x: f32[4]):\n e = exp(x)\n return convert(e, dtype=dtype.f16), neg(e)",
    ],
)
def test_what_would_gain_nothing_or_break_is_left_alone(text):
    assert_leaves_alone(TO_HALF, text)


@pytest.mark.parametrize(("precision", "error"), [("fp16", 3e-3), ("bf16", 3e-2)])
@pytest.mark.parametrize("name", NETWORKS)
def test_networks_lose_a_little(name, precision, error, target):
    model, feeds = NETWORKS[name]()
    [exact], [rough] = (fusile.compile(model, target, precision=each).run(feeds(2, 9)) for each in (None, precision))
    assert rough.dtype == np.float32
    assert error / 100 < np.linalg.norm(rough - exact) / np.linalg.norm(exact) < error


def test_an_unknown_precision_is_refused():
    with pytest.raises(fusile.FusileError, match="no precision 'half'"):
        fusile.compile(NETWORKS["bert"]().model, precision="half")
