"""Integer weights in panels of words, which the processor's dot product sums exactly.

A line is a word of four weights for each column of a panel. What a line cannot hold spills into extra lines at the
end of its panel, each with the place in the depth that it belongs to. That is whatever lies beyond int8, and for a
microkernel that saturates whatever could overflow 16 bits. Trained weights are mostly small, so they spill little.
"""

from dataclasses import dataclass

import numpy as np

from fusile.ir.dtypes import INT8, INT16, INT32, UINT8, Array
from fusile.targets.cpu.microkernels.microkernel import WORD
from fusile.targets.cpu.ops.packed import Pack, as_words

NO_PLACE = -1
_BUDGET = np.iinfo(INT16).max // np.iinfo(UINT8).max  # for the weights of one sign whose products meet in 16 bits
_LINE_COSTS = {1: 1.0, 2: 0.78}  # by the length of a chain, whose lines share the widening of their sums
_SAMPLED_LINES = 4096  # to choose that length
_SPILL_COST = 1.25
_ROOM_STEPS = 8  # spills get room in eighths of the depth, so that like layers have one shape and share a kernel


@dataclass(frozen=True)
class IntegerPanels:
    lines: Array  # int32[groups, panels, depth + room, width]
    places: Array  # int32[groups, panels, room + 1], with NO_PLACE after a panel's last spill
    chain: int  # how many consecutive lines may be summed in 16 bits

    @staticmethod
    def of(weights: Array, run: int, width: int, saturates: bool, multiple: int = 1) -> "IntegerPanels":
        """From int16[groups, bytes of depth, columns]. A chain starts anew after each `run` lines.

        A panel has room to be read in a `multiple` of lines.
        """
        panels = Pack(width).evaluate(weights)
        lines = np.ascontiguousarray(panels).reshape(-1, run, WORD, width)
        sample = lines[:: len(lines) * run // _SAMPLED_LINES + 1]
        chains = _LINE_COSTS if saturates else (1,)
        best = _Spilled.of(lines, min(chains, key=lambda chain: _Spilled.of(sample, chain, saturates).cost), saturates)
        stack, depth = panels.shape[:2], panels.shape[2] // WORD
        lines, places = (x.reshape(*stack, *x.shape[1:]) for x in best.arranged(depth, multiple))
        return IntegerPanels(lines, places, best.chain)

    def weights(self) -> Array:
        """The inverse of `of`, but for the columns that fill the last panel: [groups, panels, bytes, width]."""
        depth = self.lines.shape[2] - (self.places.shape[2] - 1)
        lines = np.ascontiguousarray(self.lines)[..., np.newaxis].view(INT8).astype(INT16)
        group, panel, spill = np.nonzero(self.places != NO_PLACE)
        np.add.at(lines, (group, panel, self.places[group, panel, spill]), lines[group, panel, depth + spill])
        return lines[:, :, :depth].swapaxes(-1, -2).reshape(*lines.shape[:2], depth * WORD, -1)


@dataclass(frozen=True)
class _Spilled:
    chain: int
    kept: Array  # [lines, WORD, width], as is `spills`
    spills: Array
    sources: Array  # for each spill, its line

    @staticmethod
    def of(runs: Array, chain: int, saturates: bool) -> "_Spilled":
        kept = _fitting(runs, chain, saturates).reshape(-1, *runs.shape[2:])
        rest, sources = runs.reshape(kept.shape) - kept, np.arange(len(kept))
        rounds = [(rest[:0], sources[:0])]
        while (spilling := rest.any(axis=(1, 2))).any():
            rest, sources = rest[spilling], sources[spilling]
            rounds.append((taken := _fitting(rest[:, np.newaxis], 1, saturates)[:, 0], sources))
            rest = rest - taken
        return _Spilled(chain, kept, *map(np.concatenate, zip(*rounds, strict=True)))

    @property
    def cost(self) -> float:
        return len(self.kept) * _LINE_COSTS[self.chain] + len(self.spills) * _SPILL_COST

    def arranged(self, depth: int, multiple: int) -> tuple[Array, Array]:
        """The lines and the places of each panel."""
        order = np.argsort(self.sources)
        panel, place = np.divmod(self.sources[order], depth)
        slot = np.arange(len(panel)) - np.searchsorted(panel, panel)
        step, count = -(-depth // _ROOM_STEPS), len(self.kept) // depth
        room = (slot.max(initial=0) // step + 1) * step if len(slot) or multiple == 1 else -depth % multiple
        lines = np.zeros((count, depth + room, self.kept.shape[-1]), INT32)
        lines[:, :depth] = _words(self.kept).reshape(count, depth, -1)
        lines[panel, depth + slot] = _words(self.spills[order])
        places = np.full((count, room + 1), NO_PLACE, INT32)
        places[panel, slot] = place
        return lines, places


def _words(lines: Array) -> Array:
    return as_words(lines.astype(INT8))[:, 0]


def _fitting(runs: Array, chain: int, saturates: bool) -> Array:
    """As much of [runs, lines, WORD, width] as can be summed exactly, `chain` lines at a time."""
    kept: Array = runs.clip(np.iinfo(INT8).min, np.iinfo(INT8).max)
    if not saturates:
        return kept
    _, length, _, width = runs.shape
    padded = np.pad(kept, [(0, 0), (0, -length % chain), (0, 0), (0, 0)])
    chains = padded.reshape(-1, chain, 2, 2, width)  # lines, the halves of a word, and the bytes of a half
    total, magnitude = (x.sum((1, 3), INT16) for x in (chains, np.abs(chains)))
    which, half, column = np.nonzero(magnitude + np.abs(total) > 2 * _BUDGET)
    meeting = chains[which, :, half, :, column].reshape(-1, 2 * chain)
    gains, losses = (np.minimum(np.maximum(x, 0).cumsum(1), _BUDGET) for x in (meeting, -meeting))
    chains[which, :, half, :, column] = np.diff(gains - losses, prepend=0).reshape(-1, chain, 2)
    return padded[:, :length]
