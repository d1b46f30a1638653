"""Calibrating on image files."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image

import fusile
from fusile import FusileError
from fusile.cli import main
from fusile.tools.quantize.images import Preparation
from tests.oracle import parse_model
from tests.test_quantize import normal, quantize

PIXELS = np.random.default_rng(0).integers(256, size=(3, 8, 12, 3), dtype=np.uint8)
MEAN, DEVIATION = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)


def network(dims="batch, 3, height, width"):
    return parse_model(
        f"g (float[{dims}] x) => (float[n, 4, h, v] y) {{ y = Conv(x, w) }}", 21, {"w": normal(4, 3, 3, 3)}
    )


@pytest.fixture
def folder(tmp_path):
    """As ImageNet's: a folder for each class, and files that are no images."""
    for number, pixels in enumerate(PIXELS):
        (tmp_path / f"class{number}").mkdir()
        Image.fromarray(pixels).save(tmp_path / f"class{number}" / "photo.PNG")
    for name in ("labels.json", "._photo.png"):
        (tmp_path / name).write_text("[]")
    return tmp_path


def prepared(path, dtype, dims, **options):
    return Preparation(**options).sample(path, [("x", fusile.Shape(dtype, dims))])["x"]


def test_a_folder_of_images_is_their_normalized_middles(folder):
    arrays = np.float32((PIXELS[:, :, 2:10] / 255 - MEAN) / DEVIATION).transpose(0, 3, 1, 2)
    from_files = quantize(network(), calibration=folder, image_size=8, image_mean=MEAN, image_deviation=DEVIATION)
    assert from_files == quantize(network(), calibration=[{"x": x[np.newaxis]} for x in arrays])


def test_the_input_tells_the_size_the_layout_and_the_type(folder):
    path = folder / "class0" / "photo.PNG"
    assert np.array_equal(prepared(path, "uint8", [2, 8, 12, 3]), [PIXELS[0]] * 2)
    grey = prepared(path, "float16", [1, 8, 12])
    assert grey.dtype == np.float16 and grey[0] == pytest.approx(PIXELS[0] @ [0.299, 0.587, 0.114] / 255, abs=0.003)


def test_images_are_turned_upright_and_may_have_sixteen_bits(tmp_path):
    orientation, exif = 0x0112, Image.Exif()
    exif[orientation] = 6
    Image.fromarray(PIXELS[0]).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(PIXELS[0, ..., 0] * np.uint16(257)).save(tmp_path / "deep.png")
    assert np.array_equal(prepared(tmp_path / "turned.png", "uint8", [12, 8, 3]), np.rot90(PIXELS[0], -1))
    assert np.array_equal(prepared(tmp_path / "deep.png", "uint8", [8, 12, 1]), PIXELS[0, ..., :1])


def test_the_command_takes_images(folder):
    onnx.save(network(), path := folder / "model.onnx")
    options = [
        "--image-size",
        "6,9",
        "--image-mean",
        "0.5,0.4,0.3",
        "--image-deviation",
        "0.25",
        "--target",
        "ref",
        "--json",
    ]
    report = json.loads(CliRunner().invoke(main, ["quantize", str(path), "-c", str(folder), *options]).stdout)
    program = quantize(network(), calibration=folder, image_size=(6, 9), image_mean=MEAN, image_deviation=0.25)
    assert (report["samples"], report["output_errors"]) == (3, program.report.output_errors)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image_size": None}, "no fixed size"),
        ({"image_size": 0}, "positive integers"),
        ({"image_size": (1, 2, 3)}, "one finite number or 2"),
        ({"image_mean": "grey"}, "one finite number or 3"),
        ({"image_deviation": 0}, "no zero"),
    ],
)
def test_mistakes_are_named(folder, options, message):
    with pytest.raises(FusileError, match=message):
        quantize(network(), calibration=folder, **{"image_size": 8, **options})


def test_a_broken_image_and_a_model_that_takes_none_are_named(folder):
    with pytest.raises(FusileError, match="Images suit a model"):
        quantize(parse_model("g (float[2] x) => (float[2] y) { y = Relu(x) }"), calibration=folder)
    (folder / "cut.png").write_bytes((folder / "class0" / "photo.PNG").read_bytes()[:60])
    with pytest.raises(FusileError, match=r"Cannot read the image .*cut\.png"):
        quantize(network("1, 3, 8, 8"), calibration=folder)
