"""One compilation of a program, and all that an engine has compiled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from fusile.ir.guards import Guard
from fusile.ir.inputs import TensorInfo
from fusile.runtime.executable import Compiler, Executable
from fusile.runtime.signature import Signature
from fusile.runtime.sources import Source

Occasion = Literal["declared", "optimal", "call"]
Pairs = tuple[tuple[str, str], ...]


@dataclass(frozen=True, eq=False)
class Variant:
    """Valid for the calls that fit its signature and pass its guards."""

    occasion: Occasion  # the sizes that it was compiled for
    signature: Signature
    outputs: list[TensorInfo]
    guards: Sequence[Guard]
    draws: bool  # random numbers
    executable: Executable


@dataclass(frozen=True)
class Compiled:
    """What saves another engine the work of compiling."""

    variants: Sequence[Variant] = ()
    streams: Mapping[Pairs, tuple[dict[str, int], Compiled]] = field(default_factory=dict)  # see `StreamSource.axes`
    spare: Sequence[Variant] = ()
    """These count as variants only once a call has needed them."""

    @property
    def added(self) -> int:
        """How many variants are due to calls and streams."""
        called = sum(variant.occasion == "call" for variant in (*self.variants, *self.spare))
        return called + sum(1 + inner.added for _, inner in self.streams.values())

    def as_new(self) -> Compiled:
        """For an engine that behaves as if it had never been called."""
        return replace(
            self,
            variants=[variant for variant in self.variants if variant.occasion != "call"],
            streams={pairs: (axes, inner.as_new()) for pairs, (axes, inner) in self.streams.items()},
            spare=[variant for variant in self.variants if variant.occasion == "call"],
        )


class Snapshot(NamedTuple):
    """All of an engine that is saved."""

    source: Source
    inputs: Sequence[TensorInfo]
    compiler: Compiler
    compiled: Compiled
