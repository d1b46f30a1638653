"""Shapes. MIGraphX has no rank 0: its scalar has one axis, of length 1 and stride 0."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

import ml_dtypes
import numpy as np

from fusile.errors import FusileError
from fusile.ir.dims import Dim, Size, all_static, bounds, static
from fusile.ir.dtypes import DType
from fusile.ir.shape import Shape

UNBOUNDED = 2**64 - 1

_TYPES: dict[str, DType] = {  # in the order of MIGraphX's numbers for them
    "bool_type": np.dtype("bool"),
    "half_type": np.dtype("float16"),
    "float_type": np.dtype("float32"),
    "double_type": np.dtype("float64"),
    **{f"{x}_type": np.dtype(x) for x in ("uint8", "int8", "uint16", "int16", "int32", "int64", "uint32", "uint64")},
    "fp8e4m3fnuz_type": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "fp8e4m3fn_type": np.dtype(ml_dtypes.float8_e4m3fn),
    "fp8e5m2_type": np.dtype(ml_dtypes.float8_e5m2),
    "bf16_type": np.dtype(ml_dtypes.bfloat16),
    "fp8e5m2fnuz_type": np.dtype(ml_dtypes.float8_e5m2fnuz),
}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}

ElementType = IntEnum("ElementType", list(_TYPES), start=0)  # type: ignore[misc]


def element_type(spelled: str | int) -> DType:
    """From a `type_t`, its number or its name, or from the name in C++, such as `float` or `int64_t`."""
    for member in ElementType:
        if spelled in (member, member.name, member.name.removesuffix("_type"), member.name.removesuffix("ype")):
            return _TYPES[member.name]
    raise FusileError(f"{spelled!r} is not an element type; choose from {list(_TYPES)}.")


@dataclass
class DynamicDimension:
    min: int = 0
    max: int = 0
    optimals: Collection[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.optimals = set(self.optimals)

    def is_fixed(self) -> bool:
        return self.min == self.max


def as_size(dimension: DynamicDimension, name: str | None = None) -> Size:
    if not isinstance(dimension, DynamicDimension):
        raise FusileError(f"{dimension!r} is not a shape.dynamic_dimension.")
    most = None if dimension.max == UNBOUNDED else dimension.max
    return (
        most if most == dimension.min else Dim(name, min=dimension.min, max=most, optimals=sorted(dimension.optimals))
    )


def _as_dimension(size: Size) -> DynamicDimension:
    least, most = bounds(size)
    optimals = size.optimals if isinstance(size, Dim) else ()
    return DynamicDimension(int(max(least, 0)), int(min(most, UNBOUNDED)), optimals)


class shape:
    dynamic_dimension = DynamicDimension
    type_t = ElementType

    def __init__(
        self,
        *,
        type: str | int = "float",
        lens: Sequence[int] = (),
        strides: Sequence[int] | None = None,
        dyn_dims: Sequence[DynamicDimension] = (),
        permutation: Sequence[int] | None = None,
    ) -> None:
        """`permutation` lists the axes from the slowest in memory to the fastest."""
        if dyn_dims and (len(lens) or strides is not None):
            raise FusileError("A shape has either `dyn_dims`, or `lens` and `strides`.")
        self._shape = Shape(element_type(type), [as_size(dimension) for dimension in dyn_dims] or lens, strides)
        if permutation is not None:
            if strides is not None or sorted(permutation) != list(range(len(lens))):
                raise FusileError(f"`permutation` takes the place of `strides`, and orders all {len(lens)} of `lens`.")
            self._shape = Shape.in_order(self._shape.dtype, self._shape.dims, permutation)

    @staticmethod
    def _of(native: Shape) -> shape:
        wrapper = shape()
        wrapper._shape = native
        return wrapper

    @property
    def _static(self) -> Shape:
        if self.dynamic():
            raise FusileError(f"The shape {self} is dynamic, so it has only `dyn_dims`.")
        return self._shape

    def type(self) -> ElementType:
        if self._shape.dtype not in _NAMES:
            raise FusileError(f"MIGraphX has no type for {self._shape}.")
        return ElementType[_NAMES[self._shape.dtype]]

    def type_string(self) -> str:
        return _NAMES.get(self._shape.dtype, f"{self._shape.dtype}_type")

    def type_size(self) -> int:
        return self._shape.dtype.itemsize

    def lens(self) -> list[int]:
        return list(all_static(self._static.dims)) or [1]

    def strides(self) -> list[int]:
        return list(all_static(self._static.strides)) or [0]

    def ndim(self) -> int:
        return max(self._shape.rank, 1)

    def elements(self) -> int:
        return static(self._static.elements)

    def bytes(self) -> int:
        """For a dynamic shape, at its largest."""
        return int(min(bounds(self._shape.bytes)[1], UNBOUNDED))

    def dyn_dims(self) -> list[DynamicDimension]:
        return [_as_dimension(size) for size in self._shape.dims or (1,)]

    def dynamic(self) -> bool:
        return self._shape.dynamic

    def packed(self) -> bool:
        return not self.dynamic() and self._shape.packed

    def standard(self) -> bool:
        return not self.dynamic() and self._shape.standard

    def transposed(self) -> bool:
        return not self.dynamic() and self._shape.transposed

    def broadcasted(self) -> bool:
        return not self.dynamic() and 0 in self.strides()

    def scalar(self) -> bool:
        return not self.dynamic() and self._shape.scalar

    def __eq__(self, other: object) -> bool:
        return isinstance(other, shape) and repr(self) == repr(other)

    def __repr__(self) -> str:
        if self.dynamic():
            ranges = (f"[ {x.min}, {x.max}, {_braced(sorted(x.optimals))} ]" for x in self.dyn_dims())
            return f"{self.type_string()}, {_braced(list(ranges))}"
        return f"{self.type_string()}, {_braced(self.lens())}, {_braced(self.strides())}"


def _braced(items: Sequence[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def native_shape(s: shape, *, static: bool = False) -> Shape:
    if not isinstance(s, shape):
        raise FusileError(f"{s!r} is not a migraphx.shape.")
    native = s._static if static else s._shape
    return Shape(native.dtype) if (native.dims, native.strides) == ((1,), (0,)) else native
