import tracemalloc

import numpy as np
import pytest

import fusile
from fusile.ops.indexing import Gather
from tests.oracle import assert_agrees, assert_compiled_once, assert_same, node_model, parse_model


def images(rng, *shapes):
    return [{"x": rng.standard_normal(shape, "f")} for shape in shapes or [(2, 3, 5, 7), (1, 2, 10, 4)]]


def resize_model(feeds, scales=None, sizes=None, opset=19, **attributes):
    weights = {"scales": np.float32(scales)} if scales else {"sizes": np.int64(sizes)}
    inputs = ["x", "", "scales"] if scales else ["x", "", "", "sizes"]
    return node_model("Resize", feeds, weights, inputs=inputs, opset=opset, **attributes)


@pytest.mark.parametrize(
    ("scales", "attributes"),
    [
        ([2, 3], {}),
        ([2, 3], {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "round_prefer_ceil"}),
        ([0.7, 2], {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}),
        ([0.7, 1.5], {"mode": "linear", "coordinate_transformation_mode": "half_pixel_symmetric"}),
        ([0.3, 2], {"mode": "linear", "coordinate_transformation_mode": "pytorch_half_pixel"}),
        ([0.3, 2.5], {"mode": "linear", "coordinate_transformation_mode": "align_corners"}),
        ([1.3, 0.6], {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1}),
        ([0.4, 1.5], {"mode": "cubic", "antialias": 1}),
    ],
    ids=str,
)
def test_constant_scales_serve_all_sizes(target, rng, scales, attributes):
    calls = images(rng)
    assert_compiled_once(resize_model(calls[0], [1, 1, *scales], **attributes), target, *calls)


@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
def test_constant_sizes_serve_all_sizes(target, rng, policy):
    calls = images(rng, (2, 3, 6, 12), (1, 2, 8, 4))
    model = resize_model(
        calls[0], sizes=[4, 4], axes=[2, 3], mode="linear", antialias=1, keep_aspect_ratio_policy=policy
    )
    assert_compiled_once(model, target, *calls)


@pytest.mark.parametrize(
    ("shape", "sizes", "attributes"),
    [
        ((2, 3, 90, 131), [2, 3, 7, 10], {"mode": "cubic", "exclude_outside": 1}),
        ((1, 90, 131, 3), [1, 11, 9, 3], {"mode": "linear"}),
        ((1, 1, 5, 300), [1, 1, 12, 1], {"mode": "linear"}),
    ],
)
def test_antialiasing_averages_many_pixels(target, rng, shape, sizes, attributes):
    calls = [{"x": rng.random(shape, "f")}]
    model = resize_model(calls[0], sizes=sizes, antialias=1, symbolic=False, **attributes)
    assert_compiled_once(model, target, *calls)


def test_shrinking_a_photo_takes_less_memory_than_the_photo(rng):
    feeds = {"x": rng.integers(0, 256, (1, 3, 600, 900), np.uint8)}
    engine = fusile.compile(resize_model(feeds, sizes=[32, 32], axes=[2, 3], mode="cubic", antialias=1), threads=1)
    tracemalloc.start()
    [y] = engine.run(feeds)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert y.nbytes < peak < feeds["x"].nbytes and abs(y - 127.5).max() < 20


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_the_early_forms(target, rng, mode):
    calls = images(rng)
    assert_compiled_once(node_model("Upsample", calls[0], opset=7, mode=mode, scales=[1.0, 1, 2, 1.5]), target, *calls)
    scales = {"scales": np.float32([1, 1, 0.6, 2.5])}
    assert_compiled_once(node_model("Resize", calls[0], scales, opset=10, mode=mode), target, *calls)


def test_scales_that_are_computed_from_sizes_need_no_variant(target, rng):
    model = parse_model(
        """g (float[n,c,h,w] x) => (y) {
            dims = Shape(x)
            spatial = Gather(dims, last_two)
            real = Cast <to=1> (spatial)
            ratio = Div(wanted, real)
            scales = Concat <axis=0> (ones, ratio)
            y = Upsample <mode="linear"> (x, scales)
        }""",
        opset=9,
        weights={"last_two": np.int64([2, 3]), "wanted": np.float32([12, 14]), "ones": np.float32([1, 1])},
    )
    assert_compiled_once(model, target, *images(rng))


def test_opset_11_takes_empty_tensors_for_absent_ones(target, rng):
    calls, weights = images(rng), {"none": np.float32([]), "sizes": np.int64([2, 3, 4, 9])}
    coordinates = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
    model = node_model("Resize", calls[0], weights, inputs=["x", "none", "none", "sizes"], opset=11, **coordinates)
    assert_compiled_once(model, target, *calls)


def test_nearest_by_a_whole_factor_gathers_nothing(rng):
    program = fusile.parse_onnx(resize_model(images(rng)[0], [1, 1, 2, 3]))
    assert not any(isinstance(instruction.op, Gather) for instruction in program.main)


def test_integers_are_rounded_and_saturated(target):
    feeds = {"x": np.uint8([0, 255, 255, 0])}
    [y] = fusile.compile(resize_model(feeds, [2], mode="cubic"), target).run(feeds)
    assert_same(y, np.uint8([0, 58, 197, 255, 255, 197, 58, 0]))


def test_an_empty_batch_is_resized(target, rng):
    [feeds, empty] = images(rng, (2, 3, 4, 4), (0, 3, 4, 2))
    [y] = fusile.compile(resize_model(feeds, [1, 1, 2, 1.5], mode="linear"), target).run(empty)
    assert y.shape == (0, 3, 8, 3)


@pytest.mark.parametrize(
    ("scales", "attributes", "message"),
    [([1, 1, 2], {}, "needs 4 numbers"), ([1, 1, 0, 1], {}, "must be positive"), ([1] * 4, {"mode": "area"}, "'area'")],
)
def test_bad_resizes_are_refused(rng, scales, attributes, message):
    with pytest.raises(fusile.FusileError, match=message):
        fusile.compile(resize_model(images(rng)[0], scales, **attributes), "ref")


@pytest.mark.parametrize(
    ("mode", "padding", "align"),
    [
        ("bilinear", "zeros", 0),
        ("bilinear", "reflection", 1),
        ("nearest", "reflection", 0),
        ("bicubic", "border", 1),
        ("bicubic", "zeros", 0),
    ],
)
def test_grid_sample_far_outside_the_image(target, rng, mode, padding, align):
    calls = [{**x, "grid": 3 * rng.standard_normal((len(x["x"]), 4, 6, 2), "f")} for x in images(rng)]
    model = node_model("GridSample", calls[0], opset=16, mode=mode, padding_mode=padding, align_corners=align)
    assert_compiled_once(model, target, *calls)


def test_a_grid_that_is_not_finite_reads_nothing_outside(target):
    feeds = {"x": np.float32([[[1, 2]]]), "grid": np.float32([[[np.inf], [-np.inf], [np.nan]]])}
    [y] = fusile.compile(node_model("GridSample", feeds, padding_mode="border"), target).run(feeds)
    assert_same(y, np.float32([[[2, 1, np.nan]]]))


def test_the_zeros_around_an_image_hide_its_infinite_edge(target):
    feeds = {"x": np.float32([[[np.inf, 2]]]), "grid": np.float32([[[-3], [1]]])}
    assert_same(fusile.compile(node_model("GridSample", feeds), target).run(feeds), [np.float32([[[0, 1]]])])


def test_affine_grid_of_varying_size(target, rng):
    calls = [{"theta": rng.standard_normal((n, 2, 3), "f"), "size": np.int64([n, 3, n + 1, 4])} for n in (2, 3)]
    assert_compiled_once(node_model("AffineGrid", calls[0]), target, *calls)


def test_deformable_convolution_with_groups(target, rng):
    def call(batch, height):
        shapes = {"x": (4, 2 * height, 6), "offset": (24, height, 4), "mask": (12, height, 4)}
        return {name: rng.standard_normal((batch, *shape), "f") for name, shape in shapes.items()}

    calls, weights = [call(2, 3), call(1, 2)], {"w": rng.standard_normal((6, 2, 3, 2), "f"), "b": np.ones(6, "f")}
    geometry = {"group": 2, "offset_group": 2, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 0]}
    model = node_model("DeformConv", calls[0], weights, inputs=["x", "w", "offset", "b", "mask"], **geometry)
    assert_compiled_once(model, target, *calls)


BOXES = np.float32([[0, 0, 13, 9], [3.2, 1.5, 3.4, 2.5], [-6, -5, 30, 4], [40, 40, 50, 50]])


@pytest.mark.parametrize(("opset", "attributes"), [(10, {}), (16, {}), (16, {"mode": "max", "sampling_ratio": 2})])
def test_roi_align(target, rng, opset, attributes):
    calls = [{**images(rng)[0], "boxes": BOXES[:count], "image": np.arange(count) % 2} for count in (4, 0)]
    model = node_model(
        "RoiAlign", calls[0], opset=opset, output_height=2, output_width=3, spatial_scale=0.5, **attributes
    )
    assert assert_agrees(model, target, *calls).variants == 1


def test_max_roi_pool(target, rng):
    feeds = {**images(rng)[0], "boxes": np.hstack([np.float32([[0], [1], [1], [0]]), BOXES])}
    assert_agrees(node_model("MaxRoiPool", feeds, pooled_shape=[2, 3], spatial_scale=0.5), target, feeds)


def test_a_box_in_a_missing_image_is_an_error(target, rng):
    feeds = {**images(rng)[0], "boxes": BOXES, "image": np.arange(4)}
    with pytest.raises(fusile.FusileError, match="index 2 is outside axis 0"):
        fusile.compile(node_model("RoiAlign", feeds), target).run(feeds)
