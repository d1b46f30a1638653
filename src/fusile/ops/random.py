"""Operators that draw new numbers each time they run."""

from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dims import all_static
from fusile.ir.dtypes import FLOAT32, FLOAT64, Array
from fusile.ir.module import Module
from fusile.ir.op import Op
from fusile.ir.shape import Shape
from fusile.ops.control import nested

Streams = dict[tuple[str, float], "np.random.Generator"]

STREAMS: ContextVar[Streams] = ContextVar("streams")
"""The seeded generators of the running engine. They outlive its variants, and no other engine draws from them."""

_unseeded: "np.random.Generator | None" = None


def seed_process(seed: int) -> None:
    """Makes the operators that have no seed of their own draw from one sequence, which begins anew now."""
    global _unseeded
    _unseeded = np.random.default_rng(seed % 2**64)


@dataclass(frozen=True)
class Random(Op):
    """With a seed, each run in one engine continues the sequence of the stream of this name."""

    shape: Shape
    seed: float | None = None
    stream: str = ""
    pure = False

    def infer(self) -> Shape:
        if self.shape.dtype not in (FLOAT32, FLOAT64):
            raise FusileError(f"it draws floats, not {self.shape}")
        return self.shape.as_standard()

    def generator(self) -> "np.random.Generator":
        if self.seed is None:
            return _unseeded or np.random.default_rng()
        streams, key = STREAMS.get({}), (self.stream, self.seed)
        return streams.get(key) or streams.setdefault(key, np.random.default_rng(np.float64(self.seed).view(np.uint64)))


class RandomUniform(Random, name="random_uniform"):
    """From 0 up to 1, but never 1."""

    def evaluate(self) -> Array:
        return np.asarray(self.generator().random(all_static(self.shape.dims), self.shape.dtype))


class RandomNormal(Random, name="random_normal"):
    """With mean 0 and deviation 1."""

    def evaluate(self) -> Array:
        return np.asarray(self.generator().standard_normal(all_static(self.shape.dims), self.shape.dtype))


def draws(module: Module) -> bool:
    return any(isinstance(at.op, Random) for at in nested(module))
