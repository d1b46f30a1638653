"""Rounding weights one after the other, so that the later ones make up for the errors of the earlier (GPTQ).

An error e in a channel's weights costs e' H e, where H holds the mean products of the inputs. With H = U D U' for an
upper triangle U of unit diagonal, that is a sum of squares of which each brings in one more weight. Each weight is
rounded so as to make its own square small.
"""

from dataclasses import replace

import numpy as np

from fusile.ir.dtypes import FLOAT32, Array
from fusile.tools.quantize.rounding import Rounded

_BATCH = 64  # rows of weights whose errors are passed on in one matrix product
_LEAST_DOUBT = 0.01


def compensated(weights: Array, nearest: Rounded, products: Array, samples: int) -> Rounded:
    """On the scales and zero points of `nearest`. `products` is H, as estimated from so many rows."""
    depth = weights.shape[1]
    order = np.argsort(-np.einsum("sdd->d", products), kind="stable")  # the strongest inputs have most helpers
    feedback, size = _feedback(products.take(order, 1).take(order, 2), samples), nearest.steps.shape[2]
    steps, errors = np.empty(weights.shape, FLOAT32), np.empty(weights.shape, FLOAT32)
    for start in range(0, depth, _BATCH):
        rows = order[start : start + _BATCH]
        own = weights[:, rows]
        wanted = own + feedback[:, start : start + _BATCH, :start] @ errors[:, :start]
        for step, row in enumerate(rows):
            at, group = start + step, row // size
            target = wanted[:, step] + (feedback[:, at, np.newaxis, start:at] @ errors[:, start:at])[:, 0]
            scales, zeros = nearest.scales[:, group, 0], None if nearest.zeros is None else nearest.zeros[:, group, 0]
            steps[:, row] = chosen = nearest.format.nearest(target, scales, zeros)
            errors[:, at] = own[:, step] - chosen * scales
    return replace(nearest, steps=steps.reshape(nearest.steps.shape))


def _feedback(products: Array, samples: int) -> Array:
    """U transposed: for each weight, how much of each earlier error it takes on.

    Correlations are doubted by the share of their squares that chance alone would give. So a few samples of unrelated
    inputs change nothing, where trusting them would do harm.
    """
    depth = products.shape[-1]
    powers = np.maximum(np.einsum("sdd->sd", products), 0)
    typical = np.maximum(np.median(powers, 1, keepdims=True), _LEAST_DOUBT * powers.mean(1, keepdims=True))
    roots = np.sqrt(powers + _LEAST_DOUBT * typical + np.finfo(FLOAT32).tiny)
    correlations = products / roots[:, :, np.newaxis]
    correlations /= roots[:, np.newaxis]
    np.einsum("sdd->sd", correlations)[:] = 0
    chance = depth * (depth - 1) / samples
    squares = np.einsum("sij,sij->s", correlations, correlations)
    doubt = np.maximum(chance / np.maximum(squares, chance or 1), _LEAST_DOUBT)
    correlations *= (1 - doubt)[:, np.newaxis, np.newaxis]
    np.einsum("sdd->sd", correlations)[:] = 1
    upper = np.linalg.cholesky(correlations[:, ::-1, ::-1])[:, ::-1, ::-1]
    upper *= roots[:, :, np.newaxis]
    return np.ascontiguousarray((upper / np.einsum("sdd->sd", upper)[:, np.newaxis]).swapaxes(1, 2), FLOAT32)
