"""Matrix products and attention."""

from fusile.builder import attention, linear
from fusile.builder.value import Value
from fusile.errors import FusileError
from fusile.frontends.torch.registry import imports
from fusile.frontends.torch.site import Number, Site, typed
from fusile.ir.dims import product
from fusile.ir.dtypes import BOOL, working_type
from fusile.ir.module import Instruction
from fusile.ops.views import Reshape


@imports("matmul", "mm", "bmm", "mv", "dot")
def matmul(a: Value, b: Value) -> Value:
    return linear.matmul(a, b)


@imports("addmm", "baddbmm", "addmv")
def add_product(site: Site, c: Value, a: Value, b: Value, *, beta: float, alpha: float) -> Value:
    """A layer that flattens its input first gets it back as it was, so that no reshape parts it from what follows."""
    match a.instruction:
        case Instruction(Reshape(), [rows]) if rows.dims[-1:] == a.dims[-1:] and (a.rank, b.rank, c.rank) == (2, 2, 1):
            a = Value(rows)
    return linear.scaled_product(site, a, b, c, alpha, beta)


@imports("linear")
def linear_layer(x: Value, weights: Value, bias: Value | None) -> Value:
    y = linear.matmul(x, weights.transpose(1, 0) if weights.rank == 2 else weights)
    return y + bias if bias else y


def _with_heads(x: Value, like: Value) -> Value:
    """As [batch, heads, rows, columns]. Where several axes make the batch, they must be those of `like`."""
    if like.rank <= 4:
        return x.unsqueeze(*range(4 - x.rank))
    x = x.unsqueeze(*range(like.rank - x.rank))
    return x.broadcast(*like.dims[:-3], *x.dims[-3:]).reshape(product(like.dims[:-3]), *x.dims[-3:])


@imports("scaled_dot_product_attention")
def attend(
    site: Site,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    scale: Number | None,
) -> Value:
    if dropout:
        raise FusileError("it has dropout")
    query = query.broadcast(*site.dims[:-1], query.dims[-1])
    key, value, mask = _with_heads(key, query), _with_heads(value, query), mask and _with_heads(mask, query)
    query = _with_heads(query, query)
    scores = attention.scaled_scores(query, key, None if scale is None else typed(scale, working_type(query.dtype)))
    conditions = attention.within_window(scores, 0, right=0) if is_causal else []
    if mask and mask.dtype == BOOL:
        conditions.append(mask)
    elif mask:
        scores += mask.astype(scores.dtype)
    return attention.mix_values(attention.guarded_softmax(attention.masked(scores, conditions)), value)
