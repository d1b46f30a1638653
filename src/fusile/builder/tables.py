"""Looking values up among constant keys."""

import numpy as np

from fusile.builder.value import Value, apply, constant, where
from fusile.errors import FusileError
from fusile.ir.dtypes import INT64, STRING, Array, is_float
from fusile.ops.pointwise import IsNaN
from fusile.ops.strings import FindStrings

_COMPARED_AT_ONCE = 64  # keys; more are bisected


def find(x: Value, keys: Array) -> Value:
    """Each element's first place among `keys`, or else their number. A NaN finds a NaN."""
    if len(keys) and (x.dtype == STRING) != (keys.dtype == STRING):
        raise FusileError(f"it cannot find {x.shape} among {'strings' if keys.dtype == STRING else 'numbers'}")
    if x.dtype == STRING:
        return apply(FindStrings(tuple(keys.tolist())), x)
    x, absent = x.astype(np.result_type(x.dtype, keys.dtype)), len(keys)
    is_nan = np.isnan(keys)
    known, firsts = np.unique(keys[~is_nan].astype(x.dtype), return_index=True)
    places = np.flatnonzero(~is_nan)[firsts]
    if not len(known):
        found = constant(absent, INT64).broadcast(*x.dims)
    elif len(known) <= _COMPARED_AT_ONCE:
        found = where(x.unsqueeze(-1).equals(constant(known)), constant(places), absent).min(x.rank).squeeze(-1)
    else:
        nearest = _bisect(x, known)
        found = where(constant(known).gather(nearest).equals(x), constant(places).gather(nearest), absent)
    return where(apply(IsNaN(), x), int(is_nan.argmax()), found) if is_float(x.dtype) and is_nan.any() else found


def _bisect(x: Value, keys: Array) -> Value:
    """The place of the last of the sorted `keys` that is at most each element, or else 0."""
    table, place, span = constant(keys), constant(0, INT64), len(keys)
    while half := span // 2:
        place = where(table.gather(place + half) <= x, place + half, place)
        span -= half
    return place


def translate(x: Value, keys: Array, values: Array, default: object) -> Value:
    if len(keys) != len(values):
        raise FusileError(f"it has {len(keys)} keys, but {len(values)} values")
    return constant(np.append(values, np.array(default, values.dtype))).gather(find(x, keys))
