"""Convolutions and dense layers with their activation inside, and windows with the channels last."""

from typing import Any

from fusile.builder.value import Value
from fusile.errors import FusileError
from fusile.frontends.onnx.graph import MICROSOFT
from fusile.frontends.onnx.registry import Ints, import_as, imports
from fusile.frontends.onnx.site import Site

_ACTIVATIONS = (
    *("Clip", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "ParametricSoftplus", "Relu"),
    *("ScaledTanh", "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh", "ThresholdedRelu"),
)


def _activated(site: Site, x: Value, kind: str, **settings: float) -> Value:
    if not kind:
        return x
    if kind not in _ACTIVATIONS:
        raise FusileError(f"its activation cannot be {kind!r}")
    return import_as(site, kind, 14, x, **settings)


@imports("FusedConv", domain=MICROSOFT)
def fused_convolution(
    site: Site,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    skip: Value | None = None,
    *,
    activation: str = "",
    activation_params: tuple[float, ...] = (),
    **geometry: Any,
) -> Value:
    y = import_as(site, "Conv", 11, x, weights, bias, **geometry)
    names = ("min", "max") if activation == "Clip" else ("alpha", "beta")
    settings = {} if activation == "HardSwish" else dict(zip(names, activation_params, strict=False))
    return _activated(site, y if skip is None else y + skip, activation, **settings)


@imports("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    site: Site, a: Value, b: Value, c: Value | None = None, *, activation: str = "", **attributes: Any
) -> Value:
    own = [name for name in attributes if name.startswith("activation_")]
    settings = {name.removeprefix("activation_"): attributes.pop(name) for name in own}
    return _activated(site, import_as(site, "Gemm", 13, a, b, c, **attributes), activation, **settings)


@imports("NhwcFusedConv", domain=MICROSOFT)
def fused_convolution_of_pixels(
    site: Site, x: Value, weights: Value, bias: Value | None = None, skip: Value | None = None, **attributes: Any
) -> Value:
    y = fused_convolution(site, x.move_axis(-1, 1), weights, bias, skip and skip.move_axis(-1, 1), **attributes)
    return y.move_axis(1, -1)


@imports("NhwcConv", domain=MICROSOFT)
def convolution_of_pixels(site: Site, x: Value, weights: Value, bias: Value | None = None, **geometry: Any) -> Value:
    """Its weights have their channels last too, whatever its schema says."""
    return fused_convolution_of_pixels(site, x, weights.move_axis(-1, 1), bias, **geometry)


@imports("NhwcMaxPool", domain=MICROSOFT)
def max_pool_of_pixels(site: Site, x: Value, **geometry: Any) -> Value:
    return import_as(site, "MaxPool", 12, x.move_axis(-1, 1), **geometry).move_axis(1, -1)


@imports("ConvTransposeWithDynamicPads", domain=MICROSOFT)
def transposed_convolution_by_pads(
    site: Site, x: Value, weights: Value, pads: Ints = (), bias: Value | None = None, **geometry: Any
) -> Value:
    return import_as(site, "ConvTranspose", 11, x, weights, bias, pads=pads, **geometry)
