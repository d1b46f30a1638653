"""Random tensors."""

from fusile.builder.reductions import first_hit
from fusile.builder.value import Value, apply, constant, where
from fusile.errors import FusileError
from fusile.frontends.onnx.reader import element_type
from fusile.frontends.onnx.registry import Ints, imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dtypes import FLOAT64, DType, working_type
from fusile.ir.shape import Dims, Shape
from fusile.ops.random import Random, RandomNormal, RandomUniform


def _draw(site: Site, kind: type[Random], dtype: DType, dims: Dims, seed: float | None) -> Value:
    return apply(kind(Shape(working_type(dtype), dims), seed, "" if seed is None else site.path))


@imports("RandomNormal")
def normal(
    site: Site, *, shape: Ints, dtype: int = 1, mean: float = 0, scale: float = 1, seed: float | None = None
) -> Value:
    return normal_like(site, constant(0, element_type(dtype)).broadcast(*shape), mean=mean, scale=scale, seed=seed)


@imports("RandomNormalLike")
def normal_like(
    site: Site, x: Value, *, dtype: int = 0, mean: float = 0, scale: float = 1, seed: float | None = None
) -> Value:
    result = element_type(dtype) if dtype else x.dtype
    return (_draw(site, RandomNormal, result, x.dims, seed) * scale + mean).astype(result)


@imports("RandomUniform")
def uniform(
    site: Site, *, shape: Ints, dtype: int = 1, low: float = 0, high: float = 1, seed: float | None = None
) -> Value:
    return uniform_like(site, constant(0, element_type(dtype)).broadcast(*shape), low=low, high=high, seed=seed)


@imports("RandomUniformLike")
def uniform_like(
    site: Site, x: Value, *, dtype: int = 0, low: float = 0, high: float = 1, seed: float | None = None
) -> Value:
    result = element_type(dtype) if dtype else x.dtype
    return (_draw(site, RandomUniform, result, x.dims, seed) * (high - low) + low).astype(result)


@imports("Bernoulli")
def bernoulli(site: Site, chance: Value, *, dtype: int = 0, seed: float | None = None) -> Value:
    draw = _draw(site, RandomUniform, chance.dtype, chance.dims, seed)
    return (draw < chance.astype(draw.dtype)).astype(element_type(dtype) if dtype else chance.dtype)


@imports("Multinomial")
def multinomial(site: Site, logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Value:
    """The largest logit, once each has Gumbel noise added, is a sample of their softmax."""
    if logits.rank != 2:
        raise FusileError(f"it takes a matrix of [batch, classes], not {logits.shape}")
    batch, classes = logits.dims
    draw = _draw(site, RandomUniform, FLOAT64, (batch, sample_size, classes), seed)
    noisy = logits.astype(FLOAT64).unsqueeze(1) - (-draw.log()).log()
    return first_hit(noisy, noisy.max(2), 2).squeeze(2).astype(element_type(dtype))


@imports("Dropout", since=10)
def dropout(
    site: Site, x: Value, ratio: Value | None = None, training_mode: int = 0, *, seed: float | None = None
) -> list[Value]:
    if not training_mode:
        return [x, constant(True).broadcast(*x.dims)]
    draw = _draw(site, RandomUniform, x.dtype, x.dims, seed)
    ratio = draw.like(0.5) if ratio is None else ratio.reshape().astype(draw.dtype)
    kept = draw >= ratio
    return [where(kept, x.astype(draw.dtype) / (1 - ratio), 0).astype(x.dtype), kept]


@imports("Dropout")
def dropout_with_typed_mask(x: Value, *, ratio: float = 0.5) -> list[Value]:
    """Before opset 10, the mask has the data's type."""
    return [x, x.like(1).broadcast(*x.dims)]
