import pytest

from fusile.passes import merge_products
from tests.programs import assert_leaves_alone, assert_rewrites


def test_products_merge_with_their_biases_and_scales():
    assert_rewrites(
        merge_products,
        before="""
            main(x: f32[n, 2]):
                q = mul(add(literal(f32[2](7, 8)), matmul(x, literal(f32[2, 2](1, 2, 3, 4)))), literal(f32[()](0.5)))
                return q, matmul(x, literal(f32[2, 1](5, 6)))""",
        after="""
            main(x: f32[n, 2]):
                product = matmul(x, literal(f32[2, 3](1, 2, 5, 3, 4, 6)))
                wide = mul(add(product, literal(f32[3](7, 8, -0.0))), literal(f32[3](0.5, 0.5, 1)))
                q = slice(wide, axes=[1], starts=[0], ends=[2])
                return q, slice(wide, axes=[1], starts=[2], ends=[3])""",
    )


@pytest.mark.parametrize(
    "other",
    [
        "matmul(x, x)",
        "matmul(neg(x), literal(f32[2, 1](5, 6)))",
        "matmul(w, x)",
        "exp(matmul(x, literal(f32[2, 1](5, 6))))",
    ],
)
def test_products_of_other_operands_or_with_an_activation_stay_apart(other):
    text = f"main(x: f32[2, 2]):\n w = literal(f32[2, 2](1, 2, 3, 4))\n return matmul(x, w), {other}"
    assert_leaves_alone(merge_products, text)
