"""Operators that choose elements by their values."""

from fusile.builder import selection
from fusile.builder.value import Value
from fusile.errors import FusileError
from fusile.frontends.onnx.registry import Sizes, imports
from fusile.frontends.onnx.site import Site

imports("NonZero")(selection.non_zero)
imports("Compress")(selection.compress)
imports("Unique")(selection.unique)


@imports("TopK")
def top_k(x: Value, k: Sizes | int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    """The results are always sorted, which `sorted=0` allows. Before opset 10, `k` is an attribute."""
    counts = (k,) if isinstance(k, int) else k
    if len(counts) != 1:
        raise FusileError(f"K must hold one number, not {len(counts)}")
    return selection.top_k(x, counts[0], axis, bool(largest))


@imports("NonMaxSuppression")
def non_max_suppression(
    site: Site,
    boxes: Value,
    scores: Value,
    limit: Sizes = (),
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    most = limit[0] if limit else 0
    return selection.suppress_boxes(site, boxes, scores, most, iou_threshold, score_threshold, bool(center_point_box))
