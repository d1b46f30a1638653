"""Block sizes for each family of kernels, the likeliest first. Sizes come rounded up to a power of two, or exact."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import lru_cache

from fusile.ir.dtypes import FLOAT32, DType
from fusile.targets.gpu.codegen.arch import Arch

_LONGEST_ROW = 8192  # that a program keeps in registers
LEAST_DOT = 16
_LEAST_DEPTH = 32  # bytes
_JOINING = 16384  # what attention's second phase costs, in the units of its model


@dataclass(frozen=True)
class Plan:
    rows: int
    columns: int
    depth: int = 1
    splits: int = 1  # programs that share a tile's depth, a row's keys or a row's columns
    warps: int = 4
    stages: int = 1
    looped: bool = False  # a row of a reduction is longer than the block, or empty
    rows_first: bool = False  # neighbouring programs differ in their rows

    @property
    def plainest(self) -> "Plan":
        """For the same sizes, with nothing shared, nothing asynchronous, and too few rows for a group of warps."""
        return replace(self, rows=min(self.rows, 32), splits=1, stages=1)


def power_of_two(size: int) -> int:
    """The least one that is not below `size`."""
    return 1 << max(size - 1, 0).bit_length()


def rounded_up(size: int) -> int:
    return size and power_of_two(size)


def _shares(programs: int, steps: int, least_steps: int, most: int, arch: Arch) -> int:
    """Among how many programs to divide a loop, for each processor to get about two."""
    count = min(2 * arch.processors // max(programs, 1), steps // least_steps, most)
    return 1 << max(count, 1).bit_length() - 1


def _warps(elements: int, per_thread: int, arch: Arch) -> int:
    return min(max(elements // (per_thread * arch.warp_size), 1), 8)


def _stretch(blocks: int, arch: Arch) -> int:
    """The interpreter takes milliseconds for a block of any size, so it gets larger ones where there would be many."""
    return min(power_of_two(blocks // 128), 32) if arch.interpreted else 1


def element_plans(rows: int, columns: int, arch: Arch, widest: int = 1024) -> list[Plan]:
    """Smaller blocks for a small tensor, so that more processors share it."""
    elements = (
        1 << 14 if arch.interpreted else min(max(power_of_two(rows * columns // arch.processors) // 2, 256), 1024)
    )
    width = min(power_of_two(columns), widest, elements)
    height = min(power_of_two(rows), elements // width)
    return [Plan(height, width, warps=_warps(height * width, 8, arch))]


def row_plans(rows: int, columns: int, along_memory: bool, arch: Arch) -> list[Plan]:
    """For reductions. A row that runs across memory needs neighbours in its block, for the loads to coalesce."""
    least = 1 if along_memory else min(power_of_two(rows), 32)
    width = power_of_two(columns) if power_of_two(columns) * least <= _LONGEST_ROW else _LONGEST_ROW // 4 // least
    width *= _stretch(columns // width, arch)
    most = max(power_of_two(rows // arch.processors) // 2, least)
    plans = [
        Plan(height, width, warps=_warps(height * width, per_thread, arch), looped=not 0 < columns <= width)
        for elements, per_thread in ((_LONGEST_ROW if arch.interpreted else 1024, 8), (4096, 32))
        for height in [min(max(elements // width, least), most)]
    ]
    splits = _shares(math.ceil(rows / plans[0].rows), columns // width, 2, 1024 // plans[0].rows, arch)
    if splits >= 4:  # or the further launches cost more than they save
        plans.insert(0, replace(plans[0], splits=splits))
    return list(dict.fromkeys(plans))


def merge_plans(rows: int, length: int, arch: Arch) -> list[Plan]:
    """For sorting. The first phase compares each element with as many as there are columns."""
    return [replace(plan, depth=power_of_two(length)) for plan in element_plans(rows * length, length, arch, 64)]


def dot_length(size: int) -> int:
    return max(power_of_two(size), LEAST_DOT)


def _lengths(size: int, *choices: int) -> list[int]:
    return sorted({dot_length(min(choice, size)) for choice in choices})


def _stages(stage_bytes: int, steps: int, arch: Arch) -> list[int]:
    """As many as leave room for a second program on the processor, and as many as fit."""
    counts = (min(room // stage_bytes, arch.most_stages, steps) for room in (arch.shared_bytes // 2, arch.shared_bytes))
    return sorted({count for count in counts if count >= min(3, steps, arch.most_stages)})


def dotless_plans(rows: int, columns: int) -> list[Plan]:
    """For the types that Triton's `dot` does not take. All of a block's products are in registers at once."""
    return [Plan(min(power_of_two(rows), 32), min(power_of_two(columns), 32), 8)]


@lru_cache(maxsize=4096)
def product_plans(stack: int, rows: int, columns: int, depth: int, dtype: DType, tf32: bool, arch: Arch) -> list[Plan]:
    on_matrix_units = tf32 or dtype != FLOAT32
    lengths = (16, 32, 64, 128, 256) if on_matrix_units else (16, 32, 64, 128)
    depths = [length // dtype.itemsize for length in ((64, 128, 256) if on_matrix_units else (64, 128))]
    plans = []
    for height, width, deep in itertools.product(
        _lengths(rows, *lengths),
        _lengths(columns, *lengths),
        _lengths(max(depth, _LEAST_DEPTH // dtype.itemsize), *depths),
    ):
        tiles, steps = stack * math.ceil(rows / height) * math.ceil(columns / width), math.ceil(depth / deep)
        warps = 8 if height * width > (1 << 13 if on_matrix_units else 1 << 12) else 4
        for splits in [1] if "tickets" in arch.off else (1, 2, 3, 4, 6, 8, 12, 16):
            if height * width <= 1 << 15 and (
                splits == 1 or (tiles * splits <= 2 * arch.processors and steps >= 2 * splits)
            ):
                plans += [
                    Plan(height, width, deep, splits, warps, stages, rows_first=rows < columns)
                    for stages in _stages((height + width) * deep * dtype.itemsize, max(steps // splits, 1), arch)
                ]
    plans.sort(key=lambda plan: _cycles(plan, stack, rows, columns, depth, dtype, on_matrix_units, arch))
    return [replace(plan, rows=plan.rows * _stretch(rows // plan.rows, arch)) for plan in plans]


def _cycles(
    plan: Plan, stack: int, rows: int, columns: int, depth: int, dtype: DType, on_matrix_units: bool, arch: Arch
) -> float:
    """A rough model of the busiest processor. It only has to bring the winner among those that are timed."""
    programs = stack * math.ceil(rows / plan.rows) * math.ceil(columns / plan.columns) * plan.splits
    turns, steps = math.ceil(programs / arch.processors), math.ceil(depth / (plan.depth * plan.splits))
    cells, stage_bytes = plan.rows * plan.columns, (plan.rows + plan.columns) * plan.depth * dtype.itemsize
    together = max(min(turns, arch.shared_bytes // (stage_bytes * plan.stages), (1 << 15) // cells), 1)
    rate = (8192 // dtype.itemsize if plan.rows >= 64 else 4096 // dtype.itemsize) if on_matrix_units else 100
    busy = max(cells * plan.depth / rate, stage_bytes / 48) + 40
    waiting = 900 / max(plan.stages - 1, 1)
    ends = 1500 + cells / 6 + (plan.splits > 1) * (2000 + plan.splits * cells / 12)
    return max(turns * (steps * busy + cells / 12), turns / together * (steps * max(busy, waiting) + ends))


@lru_cache(maxsize=4096)
def attention_plans(stack: int, rows: int, keys: int, head: int, dtype: DType, arch: Arch) -> list[Plan]:
    """`head` is the longer of a key and a value."""
    tallest = 128 if dtype != FLOAT32 or arch.interpreted else 32
    in_pieces = dtype == FLOAT32 and head > 64  # without the matrix units, a thread would hold whole queries
    depth, lengths = 32 if in_pieces else dot_length(head), [tallest // 4, tallest // 2, tallest]
    plans = [
        Plan(height, width, depth, warps=8 if in_pieces or height * max(width, head) > 1 << 13 else 4, stages=stages)
        for height in _lengths(rows, *lengths)
        for width in _lengths(keys, *(lengths if head <= 128 else lengths[:1]))  # more values would spill
        for stages in [min(math.ceil(keys / width), 3, arch.most_stages) or 1]
    ]
    small = Plan(LEAST_DOT, LEAST_DOT, depth, warps=8)
    room = arch.shared_bytes // (dtype.itemsize * power_of_two(head))
    plans = [plan for plan in plans if plan.rows + 2 * plan.columns * plan.stages <= room] or [small]

    plans += [
        replace(plan, splits=splits)
        for plan in plans
        if (splits := _shares(stack * math.ceil(rows / plan.rows), keys // plan.columns, 2, 64, arch)) > 1
    ]

    def cycles(plan: Plan) -> float:
        turns = math.ceil(stack * math.ceil(rows / plan.rows) * plan.splits / arch.processors)
        step = 1024 + max(plan.rows, tallest // 2) * plan.columns
        return turns * math.ceil(keys / (plan.columns * plan.splits)) * step + _JOINING * (plan.splits > 1)

    return sorted(plans, key=cycles)
