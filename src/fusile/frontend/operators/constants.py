"""Tensors that come from attributes and sizes."""

from typing import Any

import numpy as np

from fusile.errors import FusileError
from fusile.frontend.registry import Sizes, imports
from fusile.frontend.site import Site
from fusile.frontend.value import Value, apply, constant, from_sizes, iota, where
from fusile.ir.dims import ceil_divide, maximum
from fusile.ir.dtypes import FLOAT32, INT64, STRING, Array, DType, is_integer
from fusile.ops.pointwise import Ceil


@imports("Constant")
def constant_(**attributes: Any) -> Value:
    if len(attributes) != 1:
        raise FusileError("it needs exactly one value")
    [(name, value)] = attributes.items()
    dtypes: dict[str, DType] = {"value_float": FLOAT32, "value_int": INT64, "value_string": STRING}
    return constant(value, dtypes.get(name.removesuffix("s")))


@imports("ConstantOfShape")
def constant_of_shape(shape: Sizes, *, value: Array | None = None) -> Value:
    return constant(np.float32(0) if value is None else value.reshape(())).broadcast(*shape)


@imports("Shape")
def shape(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return from_sizes(x.dims[start:end])


@imports("Size")
def size(x: Value) -> Value:
    return from_sizes(x.shape.elements)


@imports("Range")
def range_(site: Site, start: Value, limit: Value, delta: Value) -> Value:
    start, limit, delta = start.reshape(), limit.reshape(), delta.reshape()
    if is_integer(start.dtype) and start.sizes is not None and limit.sizes is not None and delta.data is not None:
        step = int(delta.data)
        length = maximum(0, ceil_divide((limit.sizes.item() - start.sizes.item()) * np.sign(step).item(), abs(step)))
    elif is_integer(start.dtype):
        span = where(delta < 0, start - limit, limit - start)
        [length] = site.sizes(((span + abs(delta) - 1) / abs(delta)).at_least(0))
    else:
        [length] = site.sizes(apply(Ceil(), (limit - start) / delta).at_least(0).astype(INT64))
    return iota(length).astype(start.dtype) * delta + start
