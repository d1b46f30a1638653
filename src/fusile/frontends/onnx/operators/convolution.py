"""Convolutions."""

from fusile.builder import convolution
from fusile.builder.activations import swish
from fusile.builder.padding import pad_axis
from fusile.builder.precision import widened
from fusile.builder.transposed_convolution import transposed_convolution
from fusile.builder.value import Value, concat, from_sizes
from fusile.builder.windows import Geometry
from fusile.errors import FusileError
from fusile.frontends.onnx.registry import Ints, Sizes, imports
from fusile.frontends.onnx.site import Site
from fusile.ir.guards import Guard


@imports("Conv")
def convolution_(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    at = Geometry(x.dims[2:], weights.dims[2:], auto_pad, pads, strides, dilations)
    return convolution.convolution(x, weights, bias, at, group)


@imports("ConvTranspose")
def transposed_convolution_(
    site: Site,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    geometry = {"dilations": dilations, "output_padding": output_padding, "pads": pads, "strides": strides}
    return transposed_convolution(
        site, x, weights, bias, auto_pad=auto_pad, group=group, output_shape=output_shape, **geometry
    )


@imports("CausalConvWithState", since=27)
def causal_convolution(
    site: Site,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    past_state: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> list[Value]:
    if activation not in ("none", "silu", "swish"):
        raise FusileError(f"the activation must be none, silu or swish, not {activation!r}")
    if (x.rank, weights.rank) != (3, 3):
        raise FusileError(f"weights of {weights.shape} do not fit the input {x.shape}")
    length, history = x.dims[2], (weights.dims[2] - 1) * dilation
    if past_state is not None:
        site.assume(Guard(past_state.dims[-1], "==", history, "the state holds {} samples, but the window needs {}"))
    samples = pad_axis(x, 2, history, 0) if past_state is None else concat([past_state, x], 2)
    channels = int(site.constant(from_sizes(weights.dims[0])))
    y = convolution_(widened(samples), widened(weights), bias, dilations=(dilation,), group=channels)
    y = y if activation == "none" else swish(y)
    return [y.astype(x.dtype), samples.slice(2, length, length + history)]


@imports("Col2Im", since=18)
def columns_to_image(
    site: Site,
    x: Value,
    image_shape: Sizes,
    block_shape: Sizes,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    return convolution.columns_to_image(site, x, Geometry(image_shape, block_shape, "NOTSET", pads, strides, dilations))
