"""Image files as samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dims import typical
from fusile.ir.dtypes import UINT8, Array, is_float
from fusile.ir.inputs import TensorInfo
from fusile.ir.shape import Shape

_SUFFIXES = ".jpg", ".jpeg", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"
_MODES = {1: "L", 3: "RGB"}  # by the number of channels


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not path.name.startswith(".") and not path.is_dir()


@dataclass(frozen=True)
class Preparation:
    """An image is scaled to cover `size`, and its middle is cut out. Floats are `(pixel / 255 - mean) / deviation`."""

    size: int | Sequence[int] | None = None  # the height and the width
    mean: float | Sequence[float] = 0
    deviation: float | Sequence[float] = 1

    def sample(self, path: Path, signature: Sequence[TensorInfo]) -> dict[str, Array]:
        name, shape = _image_input(signature)
        first = shape.dims[-3] in _MODES or shape.dims[-1] not in _MODES
        channels, *declared = shape.dims[-3:] if first else (shape.dims[-1], *shape.dims[-3:-1])
        count = channels if isinstance(channels, int) else 3
        if count not in _MODES:
            raise FusileError(f"An image has 1 or 3 channels, but the input {name!r} is {shape}.")
        if self.size is None and not all(isinstance(length, int) for length in declared):
            raise FusileError(f"The input {name!r} has no fixed size, so give `image_size` (--image-size).")
        size = _numbers("image_size", [typical(x) for x in declared] if self.size is None else self.size, 2)
        mean, deviation = _numbers("image_mean", self.mean, count), _numbers("image_deviation", self.deviation, count)
        if (size < 1).any() or (size % 1).any() or not deviation.all():
            raise FusileError("`image_size` takes positive integers, and `image_deviation` no zero.")
        pixels = _pixels(path, _MODES[count], *map(int, size))
        if shape.dtype != UINT8:
            pixels = (pixels / 255 - mean) / deviation
        elif mean.any() or (deviation != 1).any():
            raise FusileError(f"The input {name!r} takes the pixels as bytes, so no mean or deviation applies.")
        pixels = np.moveaxis(pixels, -1, 0) if first else pixels
        batch = [length if isinstance(length, int) else 1 for length in shape.dims[:-3]]
        return {name: np.broadcast_to(pixels, (*batch, *pixels.shape)).astype(shape.dtype, order="C")}


def _image_input(signature: Sequence[TensorInfo]) -> TensorInfo:
    match signature:
        case [(_, shape) as only] if type(shape) is Shape and shape.rank in (3, 4):
            if is_float(shape.dtype) or shape.dtype == UINT8:
                return only
    inputs = ", ".join(f"{name!r} is {shape}" for name, shape in signature)
    raise FusileError(f"Images suit a model whose one input is floats or bytes of rank 3 or 4, but {inputs}.")


def _numbers(option: str, given: float | Sequence[float], count: int) -> Array:
    try:
        if np.isfinite(numbers := np.broadcast_to(np.asarray(given, float), count)).all():
            return numbers
    except (TypeError, ValueError):
        pass
    raise FusileError(f"`{option}` is one finite number{f' or {count}' * (count > 1)}, not {given!r}.")


def _pixels(path: Path, mode: str, height: int, width: int) -> Array:
    """As [height, width, channels] of uint8."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
                image = Image.fromarray((np.asarray(image) >> 8).astype(UINT8))
            return np.atleast_3d(np.asarray(ImageOps.fit(image.convert(mode), (width, height))))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise FusileError(f"Cannot read the image {str(path)!r}: {error}.") from None
