"""Building small ONNX models, and holding Fusile's results against ONNX Runtime's."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

import fusile


def parse_model(text, opset=21, weights=None):
    """A model from ONNX's text form, without its header. `weights` become initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>\n{text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(data, name) for name, data in (weights or {}).items())
    return model


def node_model(kind, feeds, weights=None, *, inputs=None, outputs=1, opset=21, domain="", symbolic=True, **attributes):
    """A model of one node, which reads the feeds and then the weights, unless `inputs` orders their names."""
    weights = weights or {}
    declared = [
        onnx.helper.make_tensor_value_info(
            name,
            onnx.helper.np_dtype_to_tensor_dtype(data.dtype),
            [f"{name}_{axis}" if symbolic and size > 1 else size for axis, size in enumerate(data.shape)],
        )
        for name, data in feeds.items()
    ]
    results = [f"y{index}" for index in range(outputs)]
    node = onnx.helper.make_node(kind, inputs or [*feeds, *weights], results, domain=domain, **attributes)
    initializers = [onnx.numpy_helper.from_array(np.asarray(data), name) for name, data in weights.items()]
    graph = onnx.helper.make_graph([node], "g", declared, [onnx.ValueInfoProto(name=y) for y in results], initializers)
    opsets = [onnx.helper.make_opsetid("", opset), onnx.helper.make_opsetid("com.microsoft", 1)]
    if domain == "ai.onnx.ml":
        opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid(domain, opset)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)


def onnxruntime_session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.x64quantprecision", "1")  # or its int8 products saturate
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def run_onnxruntime(model, feeds):
    return onnxruntime_session(model).run(None, feeds)


def assert_same(actual, expected, tolerance=1e-5, floor=None):
    """Equal in type and shape. Each float may differ by `tolerance` times its own size plus `floor`.

    The floor allows for terms that cancel. Unless it is given, it is the median size, and never more than 1.
    """
    if isinstance(expected, list):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, tolerance, floor)
        return
    if isinstance(expected, dict):
        assert actual == pytest.approx(expected, abs=tolerance)
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if "float" not in expected.dtype.name:
        np.testing.assert_array_equal(actual, expected)
        return
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    if floor is None:
        sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
        floor = min(np.median(sizes), 1) if sizes.size else 0
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * floor)


def assert_agrees(model, target, *calls, tolerance=1e-5):
    """One engine gives ONNX Runtime's results for each dict of feeds. Returns the engine."""
    engine = fusile.compile(model, target)
    assert calls
    for feeds in calls:
        assert_same(engine.run(feeds), run_onnxruntime(model, feeds), tolerance)
    return engine


def assert_compiled_once(model, target, *calls, tolerance=1e-5):
    """`assert_agrees`, with one variant for all calls and, on a target that has kernels, no host step."""
    engine = assert_agrees(model, target, *calls, tolerance=tolerance)
    assert engine.variants == 1
    assert target == "ref" or engine.host_steps == []
