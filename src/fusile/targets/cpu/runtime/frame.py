"""The words that begin a call's frame. The frame holds all of a call's state, so generated code has none.

The regions follow, and then the slots: the symbols, and all addresses, formulas and constants that launches name.
"""

from enum import IntEnum

from fusile.targets.cpu.codegen.kernel import FRAME_ERROR

LINE = 16  # words; what different threads write lies 128 bytes apart

ERROR = FRAME_ERROR
STEP = 1  # the number of the step at which the call has stopped
RESUME = 2  # where it goes on; 0 is the start
CURSOR = 3  # the table's next row
DEADLINE = 4  # of the next pause, in milliseconds; 0 until a loop has set it

TABLE = LINE  # the address of the launches and the arithmetic
POOL = LINE + 1
SEATS = LINE + 2  # the address of a line for each thread
THREADS = LINE + 3
WORKERS = LINE + 4  # how many of the pool's this call may look among
TRACING = LINE + 5  # whether to stop after each launch; another thread may set it
SHARE = LINE + 6  # each thread's bytes of the scratch block
ROOM = LINE + 7  # the bytes that all blocks together may take
TAKEN = LINE + 8

# A region is its address. A block also has its capacity, and what the allocator gave.
ADDRESS, CAPACITY, ALLOCATION, REGION_WORDS = range(4)
SCRATCH = 2 * LINE
REGIONS = SCRATCH + REGION_WORDS

# A row of the table is its own length and its step's number, and then slots: the kernel, its tasks and its arguments.
ROW_LENGTH, ROW_STEP, ROW_KERNEL, ROW_TASKS, ROW_ARGUMENTS = range(5)


def region_word(region: int) -> int:
    return REGIONS + REGION_WORDS * region


class Status(IntEnum):
    """Why `run(frame)` has returned. From `HOST_CALL` on, calling it again goes on from there."""

    DONE = 0
    FAILED = 1
    NO_MEMORY = 2
    TOO_LARGE = 3
    HOST_CALL = 4
    LAUNCHED = 5
    PAUSED = 6
