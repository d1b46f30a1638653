"""Reading and writing at coordinates that are data, like NumPy's `data[i, j]` with arrays `i` and `j`.

There is one tensor of coordinates for each leading axis of the data, and they broadcast together. The other axes
are moved whole.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dtypes import Array
from fusile.ir.guards import Guard
from fusile.ir.op import Op
from fusile.ir.shape import Dims, Shape, broadcast_dims, broadcast_guards
from fusile.ops.indexing import check_index_type, check_indices
from fusile.ops.pointwise import Add, Binary, Max, Min, Mul, common_type

COMBINATIONS: dict[str, Binary] = {op.name: op for op in (Add(), Mul(), Max(), Min())}


def point_dims(coordinates: Sequence[Shape]) -> Dims:
    """The dimensions to which the coordinates broadcast."""
    return broadcast_dims(*(coordinate.dims for coordinate in coordinates))


def _addressed_dims(data: Shape, coordinates: Sequence[Shape]) -> Dims:
    if not 1 <= len(coordinates) <= data.rank:
        raise FusileError(f"{len(coordinates)} coordinates do not fit a tensor of rank {data.rank}")
    for coordinate in coordinates:
        check_index_type(coordinate)
    return (*point_dims(coordinates), *data.dims[len(coordinates) :])


def _coordinate_guards(coordinates: Sequence[Shape]) -> Iterator[Guard]:
    return broadcast_guards(point_dims(coordinates), *(coordinate.dims for coordinate in coordinates))


def _checked(data: Array, coordinates: Sequence[Array], first_operand: int, from_end: bool) -> tuple[Any, ...]:
    points = np.broadcast_arrays(*coordinates)
    for axis, indices in enumerate(points):
        check_indices(indices, data.shape[axis], axis, first_operand + axis, from_end)
    return (*points, ...)


@dataclass(frozen=True)
class Pick(Op, name="pick"):
    """`pick(data, *coordinates)`"""

    from_end: bool = True  # whether a negative coordinate counts from the end, or is an error

    def infer(self, data: Shape, *coordinates: Shape) -> Shape:
        return Shape(data.dtype, _addressed_dims(data, coordinates))

    def requires(self, data: Shape, *coordinates: Shape) -> Iterator[Guard]:
        return _coordinate_guards(coordinates)

    def evaluate(self, data: Array, *coordinates: Array) -> Array:
        return np.asarray(data[_checked(data, coordinates, 1, self.from_end)])


@dataclass(frozen=True)
class Scatter(Op, name="scatter"):
    """`scatter(data, updates, *coordinates)`: the data, after the updates were applied in row-major order."""

    combine: str = ""  # one of COMBINATIONS; without it, an update replaces what was there
    from_end: bool = True

    def infer(self, data: Shape, updates: Shape, *coordinates: Shape) -> Shape:
        if len(dims := _addressed_dims(data, coordinates)) != updates.rank:
            raise FusileError(f"the updates must have the dimensions {list(dims)}, not {list(updates.dims)}")
        if self.combine:
            if self.combine not in COMBINATIONS:
                raise FusileError(f"updates are combined by {', '.join(COMBINATIONS)}, not by {self.combine!r}")
            COMBINATIONS[self.combine].infer(data, data)
        return Shape.in_order(common_type(data, updates), data.dims, data.order)

    def requires(self, data: Shape, updates: Shape, *coordinates: Shape) -> Iterator[Guard]:
        yield from _coordinate_guards(coordinates)
        for axis, (given, wanted) in enumerate(zip(updates.dims, _addressed_dims(data, coordinates), strict=True)):
            yield Guard(given, "==", wanted, f"axis {axis} of the updates has size {{}}, where {{}} is due")

    def evaluate(self, data: Array, updates: Array, *coordinates: Array) -> Array:
        result, points = data.copy(), _checked(data, coordinates, 2, self.from_end)
        if self.combine:
            ufunc: Any = type(COMBINATIONS[self.combine]).function
            ufunc.at(result, points, updates)
        else:
            result[points] = updates
        return result

    def overwritable(self, *inputs: Shape) -> Iterable[int]:
        return (0,)
