"""Growing a tensor in place, as a stream does with its cache."""

from collections.abc import Iterator
from dataclasses import dataclass

from fusile.errors import FusileError
from fusile.ir.dims import Size, static
from fusile.ir.dtypes import Array
from fusile.ir.guards import Guard
from fusile.ir.op import Op
from fusile.ir.shape import Shape
from fusile.ops.pointwise import common_type
from fusile.ops.views import View


class CacheFull(FusileError):
    def __init__(self, needed: int) -> None:
        super().__init__(f"The cache needs room for {needed} entries.")
        self.needed = needed


@dataclass(frozen=True)
class Filled(View, name="filled"):
    """A cache's first `length` entries along `axis`. Unlike a slice it has no guard: `append` checks for room."""

    axis: int
    length: Size

    def infer(self, cache: Shape) -> Shape:
        return cache.resized(self.axis, self.length)

    def evaluate(self, cache: Array) -> Array:
        return cache.swapaxes(0, self.axis)[: static(self.length)].swapaxes(0, self.axis)


@dataclass(frozen=True)
class Append(Op, name="append"):
    """`append(cache, part)`: the cache, with `part` written from `start` on along `axis`. What lies before stays."""

    axis: int
    start: Size
    pure = False

    def infer(self, cache: Shape, part: Shape) -> Shape:
        common_type(cache, part)
        return cache

    def requires(self, cache: Shape, part: Shape) -> Iterator[Guard]:
        for axis, (own, new) in enumerate(zip(cache.dims, part.dims, strict=True)):
            if axis != self.axis:
                yield Guard(own, "==", new, f"sizes {{}} and {{}} differ on axis {axis}")

    def evaluate(self, cache: Array, part: Array) -> Array:
        end = static(self.start) + part.shape[self.axis]
        if end > cache.shape[self.axis]:
            raise CacheFull(end)
        cache.swapaxes(0, self.axis)[static(self.start) : end] = part.swapaxes(0, self.axis)
        return cache

    @property
    def writes_into(self) -> int:
        return 0
