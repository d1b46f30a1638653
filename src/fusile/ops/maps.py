"""Maps, which are Python dicts."""

from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dims import Dim
from fusile.ir.dtypes import STRING, Array
from fusile.ir.guards import Guard
from fusile.ir.op import Op
from fusile.ir.shape import MapShape, SequenceShape, Shape


def _value_shape(entries: Shape) -> Shape:
    if not isinstance(entries, MapShape):
        raise FusileError(f"it takes a map, not {entries}")
    return entries.parts[1]


class MakeMaps(Op, name="make_maps"):
    """`make_maps(keys, rows)`: a sequence with a map for each row."""

    def infer(self, keys: Shape, rows: Shape) -> Shape:
        if (keys.rank, rows.rank) != (1, 2):
            raise FusileError(f"it takes a vector of keys and a matrix, not {keys} and {rows}")
        return SequenceShape(MapShape(Shape(keys.dtype), Shape(rows.dtype)))

    def requires(self, keys: Shape, rows: Shape) -> list[Guard]:
        return [Guard(keys.dims[0], "==", rows.dims[1], "it has {} keys, but a row has {} values")]

    def evaluate(self, keys: Array, rows: Array) -> list[dict[Any, Any]]:
        return list(map(dict, map(zip, repeat(keys.tolist()), rows.tolist())))


class ValuesAt(Op, name="values_at"):
    """`values_at(map, keys, default)`: the value of each key in a vector."""

    def infer(self, entries: Shape, keys: Shape, default: Shape) -> Shape:
        values = _value_shape(entries)
        assert isinstance(entries, MapShape)
        if (keys.rank, keys.dtype, default) != (1, entries.parts[0].dtype, values):
            raise FusileError(f"the keys {keys} and the default {default} do not fit {entries}")
        return Shape(values.dtype, keys.dims)

    def evaluate(self, entries: dict[Any, Any], keys: Array, default: Array) -> Array:
        return np.fromiter(map(entries.get, keys.tolist(), repeat(default.item())), default.dtype)


@dataclass(frozen=True)
class SortedValues(Op, name="sorted_values"):
    """A map's `count` values, in the order of their keys."""

    count: Dim

    def infer(self, entries: Shape) -> Shape:
        return Shape(_value_shape(entries).dtype, [self.count])

    def evaluate(self, entries: dict[Any, Any]) -> Array:
        return np.array([entries[key] for key in sorted(entries)], STRING)

    @property
    def binds(self) -> tuple[Dim, ...]:
        return (self.count,)
