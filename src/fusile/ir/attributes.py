"""Holding attributes from a model or a text to the annotations of what takes them."""

import reprlib
import types
import typing
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Annotated, Any

import numpy as np

from fusile.errors import FusileError

_ALIKE: dict[type, Any] = {int: Integral, float: Real, bool: Integral | np.bool_}


def check_attribute(name: str, value: object, annotation: Any) -> None:
    if not _conforms(value, annotation):
        raise FusileError(f"the attribute {name!r} cannot be {reprlib.repr(value)}")


def _conforms(value: object, annotation: Any) -> bool:
    """Of the generic types, only sequences are checked."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return _conforms(value, arguments[0])
    if origin in (typing.Union, types.UnionType):
        return any(_conforms(value, choice) for choice in arguments)
    if origin is Sequence or (origin is tuple and arguments[-1] is ...):
        return isinstance(value, tuple) and all(_conforms(item, arguments[0]) for item in value)
    if origin or annotation is Any or not isinstance(annotation, type):
        return True
    return isinstance(value, _ALIKE.get(annotation, annotation))
