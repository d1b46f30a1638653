"""Tensors that come from attributes and sizes."""

from typing import Any

import numpy as np

from fusile.builder.shapes import arange
from fusile.builder.value import Value, constant, from_sizes, iota
from fusile.errors import FusileError
from fusile.frontends.onnx.reader import element_type, stash_dtype
from fusile.frontends.onnx.registry import Sizes, imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dtypes import FLOAT32, INT64, STRING, Array, DType, working_type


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


@imports("EyeLike")
def eye_like(x: Value, *, dtype: int = 0, k: int = 0) -> Value:
    if x.rank != 2:
        raise FusileError(f"it takes a matrix, not {x.shape}")
    rows, columns = x.dims
    return (iota(rows).unsqueeze(1) + k).equals(iota(columns)).astype(element_type(dtype) if dtype else x.dtype)


@imports("Range")
def range_(site: Site, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    dtype = start.dtype
    wide = dtype if working_type(dtype) == dtype else stash_dtype(stash_type)
    return arange(site, *(x.reshape().astype(wide) for x in (start, limit, delta))).astype(dtype)
