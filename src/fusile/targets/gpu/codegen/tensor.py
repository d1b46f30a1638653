"""Reading and writing blocks of strided tensors.

A block has rows and columns, and a tensor has any number of axes. A `Span` joins the two: it counts through several
axes as one. Each tensor divides that count only where its own strides force it to.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fusile.ir.dims import Size, ceil_divide, product
from fusile.ir.dtypes import BOOL, INT64, UINT8, DType
from fusile.ir.shape import Dims, Shape
from fusile.targets.gpu.codegen.kernel import Kernel, Pointer
from fusile.targets.gpu.codegen.value import Index, Value, every


class Walk(NamedTuple):
    """Some places along an axis, `step` apart."""

    axis: int
    places: Size
    step: Size = 1


def walks(dims: Dims, axes: Iterable[int]) -> list[Walk]:
    return [Walk(axis, dims[axis]) for axis in axes]


def extent(path: Sequence[Walk]) -> Size:
    return product(walk.places for walk in path)


def tiles(path: Sequence[Walk], length: int) -> Size:
    return ceil_divide(extent(path), length)


@dataclass(frozen=True)
class Span:
    path: Sequence[Walk]  # the slowest comes first
    position: Index
    inside: Value | None = None  # for a block that may hang over the end

    def along(self, path: Sequence[Walk]) -> Span:
        """The same positions, in a tensor whose axes differ."""
        return replace(self, path=path)


def block(k: Kernel, path: Sequence[Walk], tile: Index, length: int, axis: int) -> Span:
    """The `tile`th run of `length` positions, as the rows (axis 0) or the columns of a block."""
    position = k.let(tile * length + k.lanes(length, axis), "column" if axis else "row")
    even = extent(path) % length == 0 and extent(path) != 0
    return Span(path, position, None if even else k.let(position < k.index(extent(path)), "inside"))


@dataclass(frozen=True)
class Tensor:
    kernel: Kernel
    pointer: Pointer
    shape: Shape
    offset: Index = 0
    mask: Value | None = None

    @staticmethod
    def scratch(k: Kernel, name: str, dtype: DType, elements: Size, aligned: bool = True) -> Tensor:
        """The start of memory that all kernels share under this name."""
        return Tensor(k, k.scratch_pointer(name, dtype, elements, aligned), Shape(dtype))

    @property
    def address(self) -> Value:
        return Value(f"({self._access()}).to(tl.int64)", INT64)

    def viewed(self, shape: Shape) -> Tensor:
        return replace(self, shape=shape)

    def broadcast_to(self, dims: Dims) -> Tensor:
        return self.viewed(self.shape.broadcast_to(dims))

    def moved(self, elements: Index) -> Tensor:
        return replace(self, offset=self.offset + elements)

    def masked(self, *conditions: Value | None) -> Tensor:
        return replace(self, mask=every([self.mask, *conditions]))

    def at(self, *spans: Span) -> Tensor:
        """A span along which the tensor is broadcast leaves it as it is, so that less is read."""
        k, tensor = self.kernel, self
        for span in spans:
            runs = self._runs(span.path)
            for (_, stride), at in zip(runs, k.unflattened(span.position, [size for size, _ in runs]), strict=True):
                if stride != 0:
                    tensor = tensor.moved(at * k.index(stride))
            if any(stride != 0 for _, stride in runs):
                tensor = tensor.masked(span.inside)
        return tensor

    def summed_along(self, span: Span) -> Tensor:
        """`at`, with zeros past the span's end even where the tensor is broadcast."""
        if any(stride != 0 for _, stride in self._runs(span.path)):
            return self.at(span)
        return self.moved(span.position * 0).masked(span.inside)

    def _runs(self, path: Sequence[Walk]) -> list[tuple[Size, Size]]:
        strides = [self.shape.strides[walk.axis] * walk.step for walk in path]
        runs = Shape(self.shape.dtype, [walk.places for walk in path], strides).runs()
        return runs or [(2, 1)]  # a block on a single place still has its length

    def settled(self) -> Tensor:
        """With its address worked out here, before a loop."""
        k, offset = self.kernel, self.offset
        offset = offset if isinstance(offset, int) else k.let(offset, "offset")
        return replace(self, offset=offset, mask=self.mask and k.let(self.mask, "mask"))

    def _access(self) -> str:
        return f"{self.pointer.name} + {self.offset}"

    def load_raw(self, cached: bool = True) -> Value:
        """In the type that memory holds. What is masked is zero."""
        masking = f", {self.mask}, 0" if self.mask else ""
        caching = "" if cached else ", cache_modifier='.cg'"
        dtype = UINT8 if self.shape.dtype == BOOL else self.shape.dtype
        return self.kernel.let(Value(f"tl.load({self._access()}{masking}{caching})", dtype), "x").to(self.shape.dtype)

    def load(self) -> Value:
        return self.kernel.widened(self.load_raw())

    def exchange(self, function: str, value: Value, order: str = "relaxed") -> Value:
        """One of Triton's atomics. Gives what was there before."""
        masking = f", {self.mask}" if self.mask else ""
        call = f"tl.atomic_{function}({self._access()}, {value}{masking}, sem={order!r})"
        return self.kernel.let(Value(call, self.shape.dtype), "before")

    def store(self, value: Value) -> None:
        value = self.kernel.narrowed(value, self.shape.dtype)
        masking = f", {self.mask}" if self.mask else ""
        self.kernel.emit(f"tl.store({self._access()}, {value.to(UINT8) if value.dtype == BOOL else value}{masking})")
