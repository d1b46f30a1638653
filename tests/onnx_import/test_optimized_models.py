"""Networks as ONNX Runtime's own optimizer and quantizers write them."""

import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.transformers.fusion_nhwc_conv import FusionNhwcConv
from onnxruntime.transformers.onnx_model import OnnxModel

import fusile
from fusile.tools.perf import measure
from tests.networks import NETWORKS
from tests.oracle import assert_agrees, assert_compiled_once, node_model

LEVELS = onnxruntime.GraphOptimizationLevel


def optimized(model, folder, level=LEVELS.ORT_ENABLE_EXTENDED):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = level, 4
    options.optimized_model_filepath = str(folder / "optimized.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(folder / "optimized.onnx")


def kinds(model):
    return {node.op_type for node in model.graph.node}


def kernels(model, feeds):
    return sorted(" ".join(each.kernel.operators) for each in measure(fusile.compile(model), feeds, runs=1).kernels)


@pytest.mark.parametrize("name", ["resnet", "mobilenet"])
def test_fused_convolutions(name, tmp_path):
    model, feeds = NETWORKS[name]()
    fused = optimized(model, tmp_path)
    assert "FusedConv" in kinds(fused)
    assert_compiled_once(fused, "ref", feeds(2, 17))


def test_convolutions_with_channels_last_get_the_plain_kernels():
    model, feeds = NETWORKS["resnet"]()
    rewritten = OnnxModel(onnx.load_from_string(model.SerializeToString()))
    FusionNhwcConv(rewritten, update_weight=True).apply()
    assert "NhwcConv" in kinds(rewritten.model)
    assert kernels(rewritten.model, feeds(1, 16)) == kernels(model, feeds(1, 16))


def test_a_quantized_network_with_channels_last(tmp_path):
    model, feeds = NETWORKS["resnet"]()

    class Samples(quantization.CalibrationDataReader):
        get_next = iter([feeds(2, 17), None]).__next__

    path = tmp_path / "quantized.onnx"
    settings = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
    quantization.quantize_static(optimized(model, tmp_path, LEVELS.ORT_ENABLE_BASIC), path, Samples(), **settings)
    final = optimized(onnx.load(path), tmp_path, LEVELS.ORT_ENABLE_ALL)
    assert {"QLinearConv", "NhwcMaxPool"} <= kinds(final)
    assert_agrees(final, "ref", feeds(2, 17), tolerance=0.05)


def test_bitsandbytes_weights():
    model, feeds = NETWORKS["bert"]()
    quantizer = MatMulBnb4Quantizer(model, MatMulBnb4Quantizer.NF4, 16)
    quantizer.process()
    assert "MatMulBnb4" in kinds(quantizer.model.model)
    assert_agrees(quantizer.model.model, "ref", feeds(2, 5))


def test_a_model_for_one_processor_is_told_to_use_its_original():
    _, feeds = NETWORKS["resnet"]()
    model = node_model("ReorderInput", feeds(1, 8), domain="com.microsoft.nchwc")
    with pytest.raises(fusile.FusileError, match=r"nchwc.*Use the original file"):
        fusile.compile(model)
