"""Convolutions and pools. A list of one number stands for all spatial axes, and a pool may lack the batch."""

from functools import partial
from typing import TypeVar

from fusile.builder import convolution, pooling
from fusile.builder.precision import widened
from fusile.builder.transposed_convolution import transposed_convolution
from fusile.builder.value import Value
from fusile.builder.windows import Geometry
from fusile.frontends.torch.registry import Ints, imports
from fusile.frontends.torch.site import Site
from fusile.ir.dims import Size
from fusile.ir.shape import Dims
from fusile.ops.window import SumPool

Amount = TypeVar("Amount", bound=Size)


def _each(amounts: tuple[Amount, ...] | Amount, rank: int) -> tuple[Amount, ...]:
    amounts = amounts if isinstance(amounts, tuple) else (amounts,)
    return amounts * rank if len(amounts) == 1 else amounts


def _batched(x: Value, rank: int) -> Value:
    return x.unsqueeze(*range(rank + 2 - x.rank))


@imports("convolution")
def convolve(
    site: Site,
    x: Value,
    weights: Value,
    bias: Value | None,
    strides: Ints,
    pads: Ints,
    dilations: Ints,
    transposed: bool,
    extra: Ints,
    groups: int,
) -> Value:
    strides, pads, dilations, extra = (_each(each, x.rank - 2) for each in (strides, pads, dilations, extra))
    if transposed:
        return transposed_convolution(
            site,
            x,
            weights,
            bias,
            dilations=dilations,
            group=groups,
            output_padding=extra,
            pads=2 * pads,
            strides=strides,
        )
    at = Geometry(x.dims[2:], weights.dims[2:], pads=2 * pads, strides=strides, dilations=dilations)
    return convolution.convolution(x, weights, bias, at, groups)


def _geometry(
    spatial: Dims, window: Ints, strides: Ints, pads: Ints, dilations: Ints = (1,), ceil: bool = False
) -> Geometry:
    """Without strides, windows lie side by side."""
    rank = len(spatial)
    return Geometry(
        spatial,
        _each(window, rank),
        "",
        2 * _each(pads, rank),
        _each(strides or window, rank),
        _each(dilations, rank),
        ceil,
    )


def _max_pool(rank: int, x: Value, window: Ints, strides: Ints, pads: Ints, dilations: Ints, ceil: bool) -> list[Value]:
    x = _batched(x, rank)
    maxima = pooling.max_pool(x, at := _geometry(x.dims[2:], window, strides, pads, dilations, ceil))
    return [maxima, pooling.places_of_maxima(x, maxima, at)]


def _average_pool(
    rank: int, x: Value, window: Ints, strides: Ints, pads: Ints, ceil: bool, count_padding: bool, divisor: int | None
) -> Value:
    x = _batched(x, rank)
    at = _geometry(x.dims[2:], window, strides, pads, ceil=ceil)
    if divisor:
        return at.pool(SumPool, widened(x)) / divisor
    return pooling.average_pool(x, at, count_padding)


def _adaptive_average_pool(x: Value, lengths: Dims) -> Value:
    return pooling.adaptive_average_pool(_batched(x, len(lengths)), lengths)


def _adaptive_max_pool(x: Value, lengths: Dims) -> Value:
    return pooling.adaptive_max_pool(_batched(x, len(lengths)), lengths)


for _rank in (2, 3):
    imports(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    imports(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    imports(f"adaptive_avg_pool{_rank}d", f"_adaptive_avg_pool{_rank}d")(_adaptive_average_pool)
    imports(f"adaptive_max_pool{_rank}d")(_adaptive_max_pool)


@imports("col2im")
def columns_to_image(
    site: Site, x: Value, spatial: Dims, window: Ints, dilations: Ints, pads: Ints, strides: Ints
) -> Value:
    return convolution.columns_to_image(site, _batched(x, 1), _geometry(spatial, window, strides, pads, dilations))
