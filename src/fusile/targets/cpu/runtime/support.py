"""The generated functions that every compiled schedule calls: they run launches, and keep its blocks."""

from functools import cache

from fusile.ir.dtypes import INT64
from fusile.targets.cpu.codegen.function import Code, Function
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.runtime import frame as words
from fusile.targets.cpu.runtime.frame import Status
from fusile.targets.cpu.runtime.pool import run_task, share_out
from fusile.targets.cpu.runtime.system import aligned, system_of

_ALIGNMENT = 128


@cache
def launch_rows(isa: Isa) -> Code:
    """`(frame, end)`: runs the table's rows from the cursor on. Returns a status."""
    k = Function(isa)
    frame, end = k.pointer_parameter(), k.integer_parameter()
    with k.forever() as leave_if:
        leave_if(frame[words.CURSOR] >= end)
        row = (frame + words.TABLE).load_pointer(INT64) + frame[words.CURSOR]
        frame[words.CURSOR] += row[words.ROW_LENGTH]
        tasks = frame[row[words.ROW_TASKS]]
        alone = tasks.at_most(frame[words.THREADS]) <= 1
        with k.when(alone), k.loop(tasks) as task:
            run_task(k, row, frame, task, task - 1, 0)
        with k.when(~alone):
            share_out(k, row, frame, tasks)
        failed = (frame + words.ERROR).atomic_load() > 0
        with k.when(failed | ((frame + words.TRACING).atomic_load() > 0)):
            frame[words.ERROR], frame[words.STEP] = 0, row[words.ROW_STEP]
            k.finish_with(failed.select(Status.FAILED, Status.LAUNCHED))
    return k.code()


def _needed(capacity: Value) -> Value:
    """What a block was made for. Nobody touches its spare third, which saves a new one at each slightly larger size."""
    return capacity - capacity // 3


@cache
def grow_block(isa: Isa) -> Code:
    """`(frame, block, size, kept)`: returns a status."""
    k = Function(isa)
    frame, block, size, kept = k.pointer_parameter(), k.pointer_parameter(), *(k.integer_parameter() for _ in range(2))
    system, others = system_of(k), frame[words.TAKEN] - _needed(block[words.CAPACITY])
    with k.when(size > frame[words.ROOM] - others):
        k.finish_with(Status.NO_MEMORY)
    capacity = size + size // 2 + 1
    memory = system.allocate(capacity + 2 * _ALIGNMENT)
    with k.when(memory.is_null()):
        k.finish_with(Status.NO_MEMORY)
    start = aligned(memory + 8, _ALIGNMENT)  # an exported library keeps a word before a result
    with k.when(block[words.CAPACITY] > 0):
        system.copy(start, (block + words.ADDRESS).load_pointer(), kept.at_most(block[words.CAPACITY]))
        system.free((block + words.ALLOCATION).load_pointer())
    (block + words.ADDRESS).store_pointer(start)
    (block + words.ALLOCATION).store_pointer(memory)
    block[words.CAPACITY], frame[words.TAKEN] = capacity, others + _needed(capacity)
    return k.code()


@cache
def free_blocks(isa: Isa) -> Code:
    """`(frame, regions)`: the last thing that is done with a frame."""
    k = Function(isa)
    frame, regions = k.pointer_parameter(), k.integer_parameter()
    with k.loop(regions * words.REGION_WORDS + words.REGIONS, start=words.SCRATCH, step=words.REGION_WORDS) as region:
        system_of(k).free((frame + (region + words.ALLOCATION)).load_pointer())
    return k.code()
