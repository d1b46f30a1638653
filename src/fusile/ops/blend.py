"""The operator that reads images between their pixels."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dims import Size, product
from fusile.ir.dtypes import FLOAT32, FLOAT64, Array
from fusile.ir.guards import Guard
from fusile.ir.op import Op
from fusile.ir.shape import Shape
from fusile.ops.indexing import check_index_type


@dataclass(frozen=True)
class Blend(Op, name="blend"):
    """`blend(images, indices, weights, ...)`: weighted sums of pixels, in the type of the weights.

    It takes [batch, *spatial, channels] to [batch, *points, channels]. Each spatial axis has a pair of operands, of
    [taps, batch, *points], and a pixel's weight is the product of those on each axis. Outside an image lie zeros.
    """

    def infer(self, images: Shape, *taps: Shape) -> Shape:
        if not taps or len(taps) != 2 * (images.rank - 2) or any(x.rank != max(taps[0].rank, 2) for x in taps):
            raise FusileError(f"each spatial axis of {images} needs indices and weights, all of one rank")
        for indices in taps[::2]:
            check_index_type(indices)
        if {weights.dtype for weights in taps[1::2]} not in ({FLOAT32}, {FLOAT64}):
            raise FusileError("the weights must all be float32, or all float64")
        return Shape(taps[1].dtype, (*taps[0].dims[1:], images.dims[-1]))

    def requires(self, images: Shape, *taps: Shape) -> Iterator[Guard]:
        yield from (Guard(1, "<=", size, "the images are empty") for size in images.dims[1:-1])
        for at, table in enumerate(taps):
            due = (taps[at - at % 2].dims[0], images.dims[0], *taps[0].dims[2:])
            for given, size in zip(table.dims, due, strict=True):
                yield Guard(given, "==", size, "a table of taps has size {} where {} is due")

    def accepts(self, images: Shape, *taps: Shape) -> bool:
        """The channels are the lanes of a kernel's vectors."""
        return images.strides[-1] == 1 or images.dims[-1] == 1

    def flops(self, result: Shape, images: Shape, *taps: Shape) -> Size:
        return 2 * result.elements * product(indices.dims[0] for indices in taps[::2])

    def evaluate(self, images: Array, *taps: Array) -> Array:
        total = np.zeros((*taps[0].shape[1:], images.shape[-1]), taps[1].dtype)
        image = np.arange(len(images)).reshape(-1, *[1] * (taps[0].ndim - 2))
        axes = (zip(indices, weights, strict=True) for indices, weights in zip(taps[::2], taps[1::2], strict=True))
        for corner in itertools.product(*axes):
            places, weights = zip(*corner, strict=True)
            nearest = [place.clip(0, size - 1) for place, size in zip(places, images.shape[1:], strict=False)]
            inside = np.expand_dims(np.equal(places, nearest).all(0), -1)
            total += np.where(inside, images[image, *nearest].astype(total.dtype), 0) * np.prod(weights, 0)[..., None]
        return total
