"""Changes of element type."""

from fusile.builder.casts import convert
from fusile.builder.value import Value, apply
from fusile.frontends.onnx.reader import element_type
from fusile.frontends.onnx.registry import imports
from fusile.ops.conversions import BitCast


@imports("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return convert(x, element_type(to), saturate, round_mode)


@imports("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return convert(x, like.dtype, saturate, round_mode)


@imports("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    return apply(BitCast(element_type(to)), x)
