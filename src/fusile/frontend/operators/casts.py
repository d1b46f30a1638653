"""Changes of element type."""

from fusile.frontend.reader import element_type
from fusile.frontend.registry import imports
from fusile.frontend.value import Value


@imports("Cast")
def cast(x: Value, *, to: int) -> Value:
    return x.astype(element_type(to))


@imports("CastLike")
def cast_like(x: Value, like: Value) -> Value:
    return x.astype(like.dtype)
