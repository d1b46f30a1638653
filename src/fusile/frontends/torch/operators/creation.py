"""Operators that make a tensor, or copy one. The result's type and sizes say most of what they do."""

from functools import partial
from typing import Any

from fusile.builder.value import Value, iota
from fusile.frontends.torch.registry import imports
from fusile.frontends.torch.site import Number, Site, typed
from fusile.ir.dtypes import FLOAT64, INT64, is_float


@imports("scalar_tensor")
def filled(site: Site, value: Number) -> Value:
    return typed(value, site.dtype).broadcast(*site.dims)


for _value, _kinds in ((0, ["empty", "zeros"]), (1, ["ones"])):
    for _kind in _kinds:
        _plain = "empty.memory_format" if _kind == "empty" else _kind
        imports(_plain, f"{_kind}_like", f"new_{_kind}")(partial(filled, value=_value))
imports("empty_strided", "new_empty_strided", "empty_permuted")(partial(filled, value=0))


@imports("full", "full_like", "fill.Scalar", "fill.Tensor", "copy")
def filled_by_second(site: Site, _: Any, value: Number) -> Value:
    return filled(site, value)


@imports("new_full")
def new_full(site: Site, *, fill_value: Number) -> Value:
    return filled(site, fill_value)


@imports("arange", "arange.start", "arange.start_step")
def arange(site: Site, *, start: Number = 0, step: Number = 1) -> Value:
    dtype = FLOAT64 if is_float(site.dtype) else INT64
    return iota(*site.dims).astype(dtype) * typed(step, dtype) + typed(start, dtype)


@imports(
    "clone", "alias", "detach", "lift_fresh_copy", "_to_copy", "prims::convert_element_type", "_local_scalar_dense"
)
def same_elements(x: Value) -> Value:
    return x
