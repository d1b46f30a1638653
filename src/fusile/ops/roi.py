"""Operators that pool regions of interest, boxes in images, into a fixed grid of bins."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fusile.errors import FusileError, OperandError
from fusile.ir.dtypes import Array, is_float, working_type
from fusile.ir.guards import Guard
from fusile.ir.op import Op
from fusile.ir.shape import Shape
from fusile.ops.indexing import check_index_type, check_indices

MOST_SAMPLES = 2**16  # of a box along one axis; past this, the box is garbage and would exhaust the memory


@dataclass(frozen=True)
class RoiPool(Op):
    """`pool(images, boxes, image indices)`. A box is [left, top, right, bottom], and `scale` turns it into pixels."""

    bins: tuple[int, ...]
    scale: float = 1.0

    def infer(self, images: Shape, boxes: Shape, indices: Shape) -> Shape:
        check_index_type(indices)
        if (images.rank, boxes.rank, indices.rank) != (4, 2, 1) or not is_float(images.dtype):
            raise FusileError(f"it takes 2-D images of floats and a list of boxes, not {images} and {boxes}")
        if len(self.bins) != 2 or min(self.bins) < 1:
            raise FusileError(f"a box cannot be divided into {list(self.bins)} bins")
        return Shape(images.dtype, (boxes.dims[0], images.dims[1], *self.bins))

    def requires(self, images: Shape, boxes: Shape, indices: Shape) -> Iterator[Guard]:
        yield Guard(boxes.dims[1], "==", 4, "a box has {1} coordinates, not {0}")
        yield Guard(boxes.dims[0], "==", indices.dims[0], "it has {} boxes, but {} image indices")
        yield from (Guard(1, "<=", size, "the images are empty") for size in images.dims[2:])

    def evaluate(self, images: Array, boxes: Array, indices: Array) -> Array:
        check_indices(indices, len(images), axis=0, operand=2)
        wide = working_type(images.dtype)
        images, boxes = images.astype(wide, copy=False), boxes.astype(wide) * self.scale
        if not np.isfinite(boxes).all():
            raise OperandError("a box has a coordinate that is not finite", 1)
        pooled = np.zeros((len(boxes), images.shape[1], *self.bins), wide)
        for result, index, (left, top, right, bottom) in zip(pooled, indices, boxes, strict=True):
            self._pool(images[index], np.array([[top, bottom], [left, right]]), result)
        return pooled

    def _pool(self, image: Array, extents: Array, result: Array) -> None:
        """Fills `result`, which holds zeros. `extents` has the box's start and end on each spatial axis."""
        raise NotImplementedError


@dataclass(frozen=True)
class RoiAlign(RoiPool, name="roi_align"):
    """Each bin is the mean of bilinear samples or, if `largest`, the largest weighted pixel that they draw on."""

    samples: int = 0  # in a bin along each axis; by default, one for each pixel
    half_pixel: bool = False
    largest: bool = False

    def _pool(self, image: Array, extents: Array, result: Array) -> None:
        (rows, row_weights), (columns, column_weights) = map(self._taps, extents, self.bins, image.shape[1:])
        if rows.size and columns.size:
            terms = image[:, rows][..., columns] * np.multiply.outer(row_weights, column_weights)
            samples = rows.shape[1] * columns.shape[1] // 4
            result[...] = terms.max((2, 4)) if self.largest else terms.sum((2, 4)) / samples

    def _taps(self, extent: Array, bins: int, size: int) -> tuple[Array, Array]:
        """The pixels that each bin draws on along one axis, two for a sample, and their weights."""
        start, end = extent - 0.5 if self.half_pixel else extent
        width = (end - start if self.half_pixel else max(end - start, 1)) / bins
        samples = self.samples if self.samples > 0 else max(math.ceil(width), 0)
        if samples * bins > MOST_SAMPLES:
            raise OperandError(f"a box would need {samples * bins} samples along an axis of size {size}", 1)
        places = start + width * np.add.outer(np.arange(bins), (np.arange(samples) + 0.5) / samples)
        near = np.tile((places >= -1) & (places <= size), 2)
        fraction, low = np.modf(places.clip(0, size - 1))
        pixels = np.hstack([low, np.minimum(low + 1, size - 1)]).astype(np.intp)
        return pixels, (np.hstack([1 - fraction, fraction]) * near).astype(extent.dtype)


class MaxRoiPool(RoiPool, name="max_roi_pool"):
    """Each bin is the largest of the whole pixels that it touches, or zero if there are none."""

    def _pool(self, image: Array, extents: Array, result: Array) -> None:
        rows, columns = map(self._spans, extents, self.bins)
        for (row, down), (column, across) in itertools.product(enumerate(rows), enumerate(columns)):
            if (pixels := image[:, down, across]).size:
                result[:, row, column] = pixels.max((1, 2))

    @staticmethod
    def _spans(extent: Array, bins: int) -> list[slice]:
        first, last = (int(edge + math.copysign(0.5, edge)) for edge in extent)  # halves round away from zero
        length = max(last - first + 1, 1)
        edges = [(at * length // bins, -(-(at + 1) * length // bins)) for at in range(bins)]
        return [slice(max(first + start, 0), max(first + end, 0)) for start, end in edges]
