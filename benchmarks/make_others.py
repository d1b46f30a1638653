"""Write more benchmarks beside the zoo: its models at other sizes, and models that Fusile was not tuned on.

    python make_others.py FOLDER [NAME ...]

The models that are not in the zoo have seeded random weights.
"""

import sys
from pathlib import Path

import numpy as np
import onnx.parser
import torch
import transformers as hf
from make_zoo import Feeds, export, make, normal, tokens


def zoo_model(path: Path, name: str) -> Feeds:
    """Makes `path` another name for a model of the zoo, and returns that one's inputs."""
    make(path.parent, name)
    path.unlink(missing_ok=True)
    path.symlink_to(f"{name}.onnx")
    return dict(np.load(path.with_name(f"{name}.npz")))


def batch_of_8(name: str):
    return lambda path: {key: value.repeat(8, axis=0) for key, value in zoo_model(path, name).items()}


def smollm2_prefill(path: Path) -> Feeds:
    caches = {name: value[:, :, :0] for name, value in zoo_model(path, "smollm2_decode").items() if value.ndim == 4}
    ids = np.resize(tokens(128)["input_ids"][0, :100], (1, 256))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(256)[None], **caches}


def ten_nodes(path: Path) -> Feeds:
    text = """<ir_version: 8, opset_import: ["" : 17]>
    g (float[1, 16] x) => (float[1, 16] y) {
        a = MatMul(x, w)  b = Add(a, bias)  c = Relu(b)  d = MatMul(c, w)  e = Add(d, bias)
        f = Tanh(e)  g = Mul(f, x)  h = MatMul(g, w)  i = Add(h, bias)  y = Softmax(i)
    }"""
    model = onnx.parser.parse_model(text)
    weights = {"w": normal(16, 16) / 4, "bias": normal(16)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(data, name) for name, data in weights.items())
    onnx.save(model, path)
    return {"x": normal(1, 16)}


def vision(model_type, config, size: int):
    def write(path: Path) -> Feeds:
        torch.manual_seed(0)
        model = model_type(config)
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
                layer.reset_parameters()
        model.train()(torch.from_numpy(normal(2, 3, size, size, seed=1)))  # gives batch norm real statistics
        return export(model, path, {"pixel_values": normal(1, 3, size, size)}, dynamo=False)

    return write


def efficientnet(config):
    model = hf.EfficientNetForImageClassification(config)
    model.efficientnet.pooler = torch.nn.AdaptiveAvgPool2d(1)  # OpenVINO refuses the original's oversized window
    return model


def distilbert(path: Path) -> Feeds:
    torch.manual_seed(0)
    feeds = {name: value for name, value in tokens(64).items() if name != "token_type_ids"}
    return export(
        hf.DistilBertModel(hf.DistilBertConfig()), path, feeds, dynamo=False, axes={0: "batch", 1: "sequence"}
    )


RESNET18 = hf.ResNetConfig(layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000)
EFFICIENTNET_B0 = hf.EfficientNetConfig(width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280, num_labels=1000)

MODELS = {
    "resnet50_batch8": batch_of_8("resnet50"),
    "minilm_batch8": batch_of_8("minilm"),
    "smollm2_prefill": smollm2_prefill,
    "ten_nodes": ten_nodes,
    "resnet18_320": vision(hf.ResNetForImageClassification, RESNET18, 320),
    "efficientnet_b0": vision(efficientnet, EFFICIENTNET_B0, 224),
    "convnext_tiny": vision(hf.ConvNextForImageClassification, hf.ConvNextConfig(num_labels=1000), 224),
    "swin_tiny": vision(hf.SwinForImageClassification, hf.SwinConfig(num_labels=1000), 224),
    "distilbert": distilbert,
}

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for wanted in sys.argv[2:] or MODELS:
        make(Path(sys.argv[1]), wanted, MODELS)
