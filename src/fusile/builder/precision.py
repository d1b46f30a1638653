"""Computing a chain of steps in a type that is wide enough, and rounding only its result."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from fusile.builder.value import Value
from fusile.errors import FusileError
from fusile.ir.dtypes import FLOAT64, is_float, working_type

Function = TypeVar("Function", bound=Callable[..., Value])


def widened(x: Value) -> Value:
    """Floats as float32 or float64."""
    if not is_float(x.dtype):
        raise FusileError(f"it takes floats, not {x.shape}")
    return x.astype(working_type(x.dtype))


def computed_wide(function: Function) -> Function:
    """`function` gets its first argument as float32 or float64, and its result gets that argument's own type."""

    @functools.wraps(function)
    def in_wide_type(x: Value, *others: Any, **attributes: Any) -> Value:
        wide = working_type(x.dtype) if is_float(x.dtype) else FLOAT64
        return function(x.astype(wide), *others, **attributes).astype(x.dtype)

    return cast(Function, in_wide_type)
