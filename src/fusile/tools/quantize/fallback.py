"""Meeting a bound on the error, by moving layers to wider formats."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache

from fusile.tools.quantize.copies import Replacements
from fusile.tools.quantize.layers import Layer
from fusile.tools.quantize.recipe import Recipe
from fusile.tools.quantize.schemes import Replacement

_WIDENINGS = {"int4": 3, "int8": 2, "fp8": 2}  # that lead to float. Any other format needs one
_GAIN = 16  # by which each is expected to shrink a layer's error


def least_widened(
    recipe: Recipe,
    replacements: Replacements,
    sensitivity: Mapping[Layer, float],
    errors_of: Callable[[Replacements], list[float]],
    max_error: float,
) -> tuple[Replacements, list[float]]:
    """What meets the bound, without the layers that are back in float; and the outputs' errors then.

    Widenings are ranked by the error that each removes, and a bisection finds how many are needed. Errors need not
    fall with each, so fewer might do. But its answer is always one that was tried and passed, or else the float model.
    """
    possible = [
        (error / _GAIN**earlier, layer)
        for layer, error in sensitivity.items()
        for earlier in range(_WIDENINGS.get(replacements[layer].format, 1))
    ]
    ranked = [layer for _, layer in sorted(possible, key=lambda pair: -pair[0])]

    @cache
    def widened(layer: Layer, times: int) -> Replacement | None:
        if not times:
            return replacements[layer]
        narrower = widened(layer, times - 1)
        return narrower and recipe.widened(layer, narrower.format)

    def after(count: int) -> Replacements:
        times = Counter(ranked[:count])
        return {layer: each for layer in replacements if (each := widened(layer, times[layer]))}

    errors = cache(lambda count: errors_of(after(count)))
    count = bisect_left(range(len(ranked)), True, lo=1, key=lambda count: max(errors(count)) <= max_error)
    return after(count), errors(count)
