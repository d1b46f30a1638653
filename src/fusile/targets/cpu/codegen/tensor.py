"""Tensors as kernels see them: an address, dimensions and strides, indexed by scalars and vectors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from fusile.ir.dims import Size
from fusile.ir.dtypes import INT64, DType
from fusile.ir.shape import Dims, Shape
from fusile.targets.cpu.codegen.function import Function
from fusile.targets.cpu.codegen.pointer import Pointer
from fusile.targets.cpu.codegen.value import Operand, Value, pack


@dataclass(frozen=True, eq=False)
class Lanes:
    """The consecutive indices from `start` on, as a vector that is known to be consecutive."""

    start: Value
    count: int

    def __add__(self, shift: Operand) -> Lanes:
        return Lanes(self.start + shift, self.count)


Index: TypeAlias = Operand | Lanes


def as_value(k: Function, index: Index) -> Value:
    """The index as numbers to compute with."""
    return index.start + k.lane_numbers(index.count) if isinstance(index, Lanes) else k.index(index)


@dataclass(frozen=True, eq=False)
class Tensor:
    """Vector accesses obey the kernel's present mask. One that is not contiguous gathers or scatters."""

    kernel: Function
    pointer: Pointer
    shape: Shape
    roomy: bool = False  # rows have room for a whole last vector, which spares the slow masked stores

    @property
    def dims(self) -> Dims:
        return self.shape.dims

    @property
    def dtype(self) -> DType:
        return self.shape.dtype

    def viewed(self, shape: Shape) -> Tensor:
        return replace(self, shape=shape)

    def broadcast_to(self, dims: Dims) -> Tensor:
        return self.viewed(self.shape.broadcast_to(dims))

    def permuted(self, order: Sequence[int]) -> Tensor:
        return self.viewed(self.shape.permuted(order))

    def at(self, *index: Operand) -> Tensor:
        """The part that these scalars pick on the leading axes."""
        rest = Shape(self.dtype, self.dims[len(index) :], self.shape.strides[len(index) :])
        return replace(self, pointer=self._locate(index)[0], shape=rest)

    def part(self, axis: int, start: Operand, length: Size) -> Tensor:
        """A slice of one axis."""
        offset = self.kernel.index(start) * self.shape.strides[axis]
        return replace(self, pointer=self.pointer + offset, shape=self.shape.resized(axis, length))

    def _locate(self, index: Sequence[Index]) -> tuple[Pointer, int, Size]:
        """The first element's address, then the count and the stride of the `Lanes`, if they move."""
        k, pointer, count = self.kernel, self.pointer, 1
        step: Size = 0
        scattered = []
        for at, stride in zip(index, self.shape.strides, strict=False):
            if stride == 0:
                continue
            if isinstance(at, Lanes):
                count, step, at = at.count, step + stride, at.start
            offset = k.index(at) * stride if isinstance(at, Value) else k.index(stride * at)  # type: ignore[operator]
            if offset.lanes > 1:
                scattered.append(offset)
            else:
                pointer += offset
        for offset in scattered:
            pointer += offset
        return pointer, count, step

    def _spread(self, pointer: Pointer, count: int, step: Size) -> Pointer:
        return pointer + self.kernel.lane_numbers(count, INT64) * step

    def __getitem__(self, index: Sequence[Index]) -> Value:
        assert len(index) == len(self.dims)
        (pointer, count, step), mask = self._locate(index), self.kernel.mask
        if count == 1 or (step == 1 and pointer.lanes == 1):
            return pointer.load(count, None if self.roomy else mask)
        if mask is None and pointer.lanes == 1:
            return pack([pointer[step * lane] for lane in range(count)])
        return self._spread(pointer, count, step).load(mask=mask)

    def __setitem__(self, index: Sequence[Index], value: Value) -> None:
        assert len(index) == len(self.dims)
        (pointer, count, step), mask = self._locate(index), self.kernel.mask
        if count == pointer.lanes == 1:
            pointer.store(value.lane(0))
        elif count == 1 or (step == 1 and pointer.lanes == 1):
            pointer.store(value.splat(count), None if self.roomy else mask)
        elif mask is None and pointer.lanes == 1:
            for lane in range(count):
                pointer[step * lane] = value.lane(lane)
        else:
            self._spread(pointer, count, step).store(value, mask)


def merge_axes(shapes: Sequence[Shape], axes: Sequence[int]) -> tuple[list[Size], list[list[Size]]]:
    """Fewer axes that walk the same elements of tensors with equal dimensions: their sizes, and each one's strides."""
    dims: list[Size] = []
    strides: list[list[Size]] = [[] for _ in shapes]
    for axis in axes:
        if (dim := shapes[0].dims[axis]) == 1:
            continue
        if dims and all(own[-1] == shape.strides[axis] * dim for own, shape in zip(strides, shapes, strict=True)):
            dims[-1] *= dim
        else:
            dims.append(dim)
            strides = [[*own, 0] for own in strides]
        for own, shape in zip(strides, shapes, strict=True):
            own[-1] = shape.strides[axis]
    return dims, strides


def regrouped(tensors: Sequence[Tensor], *groups: Sequence[int]) -> tuple[list[Tensor], list[list[Size]]]:
    """Tensors with equal dimensions, with each group of axes merged as far as all allow; and the groups' sizes."""
    merged = [merge_axes([tensor.shape for tensor in tensors], group) for group in groups]
    dims = [dim for sizes, _ in merged for dim in sizes]
    shapes = (
        Shape(tensor.dtype, dims, [stride for _, strides in merged for stride in strides[at]])
        for at, tensor in enumerate(tensors)
    )
    return [tensor.viewed(shape) for tensor, shape in zip(tensors, shapes, strict=True)], [sizes for sizes, _ in merged]
