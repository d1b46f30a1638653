"""A before and an after for each rewrite, and a look-alike that it leaves alone."""

import pytest

from fusile import passes
from fusile.passes.forget_buffers import forget_buffers
from fusile.passes.fuse.choose_layouts import produce_transposed, slide_over_channels_last
from fusile.passes.simplify import affine_rules, algebra_rules, indexing_rules, padding_rules, view_rules
from fusile.targets.cpu.passes.pack_weights import pack_weights, widen_sums
from tests.oracle import assert_same
from tests.programs import WIDTHS, assert_leaves_alone, assert_rewrites, names, program, random_feeds

HEADER = "main(x: f32[n, 3, 4], y: f32[4], h: f16[2, 2], i: i32[4]):\n return "
WEIGHTS = "literal(f32[2, 3, 1](1, 2, 3, 4, 5, 6))"
CONV = f"convolution(x, {WEIGHTS})"


def scalar(value, dtype="f32"):
    return f"literal({dtype}[()]({value}))"


def per_channel(a, b):
    return f"literal(f32[2, 1]({a}, {b}))"


def border(value, *dims):
    return f"broadcast({scalar(value)}, dims=[n, {', '.join(map(str, dims))}])"


MATRIX, LAST = "literal(f32[4, 1](1, 2, 3, 4))", "literal(i64[1](-1))"
SQUARE = f"literal(f32[4, 4]({', '.join(map(str, range(16)))}))"

REWRITES = [
    (
        indexing_rules.gather_rows_first,
        f"gather(matmul(x, {MATRIX}), {LAST}, axis=1)",
        f"\n w = {MATRIX}\n return matmul(gather(x, {LAST}, axis=1), w)",
    ),
    (
        indexing_rules.slice_rows_first,
        f"slice(add(y, matmul(x, {SQUARE})), axes=[1], starts=[2], ends=[3])",
        f"\n w = {SQUARE}\n return add(y, matmul(slice(x, axes=[1], starts=[2], ends=[3]), w))",
    ),
    (indexing_rules.gather_rows_first, f"gather(matmul(x, {SQUARE}), {LAST}, axis=2)", None),
    (indexing_rules.gather_rows_first, f"gather(exp(x), {LAST}, axis=1)", None),
    (indexing_rules.gather_rows_first, f"\n p = matmul(x, {MATRIX})\n return p, gather(p, {LAST}, axis=1)", None),
    (view_rules.drop_idle_view, "identity(x), transpose(x, order=[0, 1, 2]), reshape(x, dims=[n, 3, 4])", "x, x, x"),
    (view_rules.drop_idle_view, "slice(y, axes=[0], starts=[0], ends=[4]), broadcast(y, dims=[4])", "y, y"),
    (view_rules.drop_idle_view, "transpose(h, order=[1, 0]), reverse(y, axes=[0])", None),
    (
        view_rules.merge_transposes,
        "transpose(transpose(x, order=[1, 0, 2]), order=[0, 2, 1])",
        "transpose(x, order=[1, 2, 0])",
    ),
    (view_rules.keep_last_dims, "reshape(reshape(x, dims=[-1]), dims=[n, 12])", "reshape(x, dims=[n, 12])"),
    (view_rules.keep_last_dims, "reshape(broadcast(y, dims=[2, 4]), dims=[8])", None),
    (view_rules.drop_empty_parts, "concat(y, literal(f32[0]()), y), concat(y)", "concat(y, y), y"),
    (view_rules.broadcast_last, "exp(broadcast(y, dims=[n, 4]))", "broadcast(exp(y), dims=[n, 4])"),
    (
        view_rules.rearrange_last,
        f"mul(transpose(x, order=[2, 1, 0]), {scalar(2)})",
        f"transpose(mul(x, {scalar(2)}), order=[2, 1, 0])",
    ),
    (view_rules.rearrange_last, "mul(transpose(x, order=[1, 0, 2]), y)", None),
    (view_rules.rearrange_last, "mul(reshape(y, dims=[2, 2]), literal(f32[1, 1, 1](2)))", None),
    (algebra_rules.drop_neutral_operand, f"mul({scalar(1)}, y)", "broadcast(y, dims=[4])"),
    (algebra_rules.drop_neutral_operand, "add(i, literal(i32[1, 1](0)))", "broadcast(i, dims=[1, 4])"),
    (algebra_rules.drop_neutral_operand, f"add(y, {scalar(0)}), sub({scalar(0)}, y), div({scalar(1)}, y)", None),
    (algebra_rules.shrink_uniform_term, "add(x, literal(f32[3, 1](2, 2, 2)))", f"add(x, {scalar(2)})"),
    (
        algebra_rules.shrink_uniform_term,
        "add(x, literal(f32[3, 1](0, -0.0, 0))), add(y, literal(f32[2, 1](2, 2)))",
        None,
    ),
    (algebra_rules.multiply_small_powers, f"pow(y, {scalar(0.5)}), pow({scalar(2)}, y)", None),
    (passes.simplify, f"pow(y, {scalar(2)}), pow(y, {scalar(3)})", "\n s = mul(y, y)\n return s, mul(s, y)"),
    (algebra_rules.drop_idle_convert, "convert(convert(h, dtype=dtype.f32), dtype=dtype.f16)", "h"),
    (algebra_rules.drop_idle_convert, "convert(convert(y, dtype=dtype.f16), dtype=dtype.f32)", None),
    (algebra_rules.drop_idle_convert, "convert(convert(y, dtype=dtype.i64), dtype=dtype.f32)", None),
    (algebra_rules.drop_unit_axes, "reduce_max(reduce_sum(y, axes=[0]), axes=[0])", "reduce_sum(y, axes=[0])"),
    (algebra_rules.drop_unit_axes, "reduce_sum(x, axes=[0])", None),
    (
        passes.simplify,
        "softmax(y)",
        f"\n e = exp(sub(y, reduce_max(y, axes=[0])))\n return mul(e, div({scalar(1)}, reduce_sum(e, axes=[0])))",
    ),
    (passes.simplify, "fill(literal(i64[1](3)), x)", f"broadcast({scalar(3)}, dims=[n, 3, 4])"),
    (
        affine_rules.fold_scale,
        f"mul(add({CONV}, {per_channel(1, 2)}), {per_channel(2, -1)})",
        f"add(convolution(x, literal(f32[2, 3, 1](2, 4, 6, -4, -5, -6))), {per_channel(2, -2)})",
    ),
    (affine_rules.fold_scale, f"mul({CONV}, literal(f32[4](1, 2, 3, 4)))", None),
    (affine_rules.fold_scale, f"div({per_channel(1, 2)}, {CONV}), div({CONV}, {per_channel(1, 0)})", None),
    (affine_rules.fold_scale, f"\n c = {CONV}\n return c, mul(c, {per_channel(2, 3)})", None),
    (
        affine_rules.fold_shift,
        f"sub(add({CONV}, {per_channel(1, 2)}), {per_channel(3, 1)})",
        f"add({CONV}, {per_channel(-2, 1)})",
    ),
    (affine_rules.fold_shift, f"sub({per_channel(3, 1)}, add({CONV}, {per_channel(1, 2)}))", None),
    (
        padding_rules.absorb_padding,
        f"convolution(concat({border(0, 3, 1)}, x, {border(0, 3, 2)}, axis=2), {WEIGHTS}, pads=[3, 0], strides=[2])",
        f"convolution(x, {WEIGHTS}, pads=[4, 2], strides=[2])",
    ),
    (padding_rules.absorb_padding, f"convolution(concat(x, {border(1, 3, 1)}, axis=2), {WEIGHTS})", None),
    (padding_rules.absorb_padding, f"convolution(concat(x, {border(0, 3, 1)}, x, axis=2), {WEIGHTS})", None),
    (
        padding_rules.absorb_padding,
        f"convolution(concat(x, {border(0, 1, 4)}, axis=1), literal(f32[1, 4, 1](1, 2, 3, 4)))",
        None,
    ),
    (passes.fold_constants, f"div({scalar(2**60 + 3, 'i64')}, {scalar(-2, 'i64')})", scalar(-(2**59) - 1, "i64")),
    (passes.fold_constants, f"exp(broadcast({scalar(1)}, dims=[300, 300]))", None),
    (passes.merge_common_subexpressions, "exp(y), exp(y), neg(y)", "\n e = exp(y)\n return e, e, neg(y)"),
    (passes.merge_common_subexpressions, "sub(x, y), sub(y, x), allocate(shape=f32[2]), allocate(shape=f32[2])", None),
    (
        slide_over_channels_last,
        "max_pool(x, window=[2])",
        "max_pool(layout(x, order=[0, 2, 1]), window=[2], channels_last=True)",
    ),
    (
        produce_transposed,
        "reshape(transpose(exp(x), order=[1, 0, 2]), dims=[3, -1])",
        "reshape(transpose(layout(exp(x), order=[1, 0, 2]), order=[1, 0, 2]), dims=[3, -1])",
    ),
    (produce_transposed, "reshape(transpose(exp(x), order=[0, 2, 1]), dims=[-1])", None),
    (
        widen_sums,
        "matmul(h, h)",
        "convert(matmul(convert(h, dtype=dtype.f32), convert(h, dtype=dtype.f32)), dtype=dtype.f16)",
    ),
    (forget_buffers, "inplace.neg(lowered.exp(y, allocate(shape=f32[4])))", "neg(exp(y))"),
]


def text(body):
    return HEADER + body if not body.startswith("\n") else HEADER.removesuffix("\n return ") + body


@pytest.mark.parametrize(("step", "before", "after"), REWRITES, ids=[f"{at}" for at in range(len(REWRITES))])
def test_rewrite(step, before, after):
    assert_rewrites(step, text(before), text(after or before))


def test_a_guard_that_equates_sizes_removes_a_symbol():
    source = program("main(a: f32[past], b: f32[new], mask: f32[total]):\n return add(concat(a, b), mask)")
    passes.specialize(source.main)
    assert "mask: f32[new + past]" in str(source)
    assert "assume(new + past == total)" in str(source)


@pytest.mark.parametrize(
    ("rows", "first"), [(1000, ["literal", "mul", "pack", "packed_matmul"]), (5, ["direct_matmul"])]
)
def test_weights_are_packed_at_once_and_activations_when_it_pays(rows, first):
    ending = f"matmul(matmul(a, mul(b, {scalar(3)})), literal(f32[2, 1](1, 2)))"
    source = program(f"main(a: f32[{rows}, 2], b: f32[2, 2]):\n return {ending}")
    feeds = random_feeds(source)
    expected = source.evaluate(feeds)
    pack_weights(source.main, WIDTHS["8 lanes"])
    assert names(source)[2:] == [*first, "literal", "packed_matmul", "return"]
    assert_same(source.evaluate(feeds), expected)


@pytest.mark.parametrize(("spread", "shared"), [("[2, 1, n, 4]", True), ("[1, 2, n, 4]", False)])
def test_grouped_heads_share_their_keys(spread, shared):
    header = "main(q: f32[4, 1, 4], k: f32[2, n, 4]):\n return "
    copied = f"reshape(broadcast(reshape(k, dims={spread}), dims=[2, 2, n, 4]), dims=[4, n, 4])"
    before = f"matmul(q, transpose({copied}, order=[0, 2, 1]))"
    after = "matmul(q, transpose(k, order=[0, 2, 1]), repeat=2)" if shared else before
    assert_rewrites(passes.simplify, header + before, header + after)


def test_a_chain_and_its_reductions_fuse():
    assert_rewrites(
        passes.fuse,
        before=text(f"\n e = exp(add(x, y))\n return div(e, add(reduce_sum(e, axes=[2]), {scalar(1)}))"),
        after=f"""body(p0: f32[n, 3, 4], p1: f32[4]):
 one = {scalar(1)}
 e = exp(add(p0, p1))
 return div(e, add(reduce_sum(e, axes=[2]), one))
{text("fused(x, y, body=body, order=[0, 1, 2])")}""",
    )


def test_an_epilogue_ends_at_a_value_that_is_returned():
    source = program(text("\n a = neg(matmul(h, h))\n return a, exp(tanh(a))"))
    passes.fuse(source.main)
    assert [names(result.op.body)[1:-1] for result in source.main.results] == [["matmul", "neg"], ["tanh", "exp"]]


@pytest.mark.parametrize("body", ["add(x, exp(y))", "reduce_sum(neg(reshape(exp(x), dims=[-1])), axes=[0]), "])
def test_what_would_be_recomputed_or_lies_behind_a_view_stays_outside(body):
    source = program(text(body))
    passes.fuse(source.main)
    assert "exp" in names(source)


def test_dead_code_goes_and_parameters_stay():
    assert_rewrites(passes.eliminate_dead_code, text("\n unused = exp(neg(x))\n return y"), text("y"))
    assert_leaves_alone(passes.eliminate_dead_code, text("exp(neg(x))"))
