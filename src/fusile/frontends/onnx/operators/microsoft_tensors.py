"""Tensor operators of ONNX Runtime's own. Most were there before ONNX had them."""

from typing import Any

from fusile.builder.value import Value, iota
from fusile.errors import FusileError
from fusile.frontends.onnx.graph import MICROSOFT
from fusile.frontends.onnx.registry import import_as, imports
from fusile.frontends.onnx.site import Site
from fusile.ir.guards import Guard


def _import_as_standard(kind: str) -> None:
    @imports(kind, domain=MICROSOFT)
    def standard(site: Site, *inputs: Value | None, **attributes: Any) -> Value:
        return import_as(site, kind, 16, *inputs, **attributes)


for _kind in ("GatherND", "GridSample", "Pad", "Trilu"):
    _import_as_standard(_kind)


@imports("Range", domain=MICROSOFT)
def range_(site: Site, start: Value, limit: Value, delta: Value | None = None) -> Value:
    return import_as(site, "Range", 11, start, limit, delta or start.like(1))


@imports("ExpandDims", domain=MICROSOFT)
def expand_dims(x: Value, axis: int) -> Value:
    return x.unsqueeze(axis)


@imports("UnfoldTensor", domain=MICROSOFT)
def unfold(site: Site, x: Value, *, size: int, dim: int = -1, step: int = 1) -> Value:
    if min(size, step) < 1:
        raise FusileError("its size and step must be positive")
    axis = x.axis(dim)
    site.assume(Guard(size, "<=", x.dims[axis], "a slice of {} is longer than the axis of {}"))
    starts = iota((x.dims[axis] - size) // step + 1) * step
    return x.gather(starts.unsqueeze(1) + iota(size), axis).move_axis(axis + 1, -1)


@imports("CDist", domain=MICROSOFT)
def distances(a: Value, b: Value, *, metric: str = "sqeuclidean") -> Value:
    """By a matrix product, as in ONNX Runtime."""
    if metric not in ("euclidean", "sqeuclidean"):
        raise FusileError(f"its metric is euclidean or sqeuclidean, not {metric!r}")
    b = b.transpose(1, 0)
    squares = ((a @ b) * -2 + (a * a).sum(1) + (b * b).sum(0)).at_least(0)
    return squares.sqrt() if metric == "euclidean" else squares
