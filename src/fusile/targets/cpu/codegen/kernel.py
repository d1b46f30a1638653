"""A kernel: the function that runs one task of one step, with its loops over threads and lanes.

Its signature is `(arguments, frame, task, scratch, previous)`. The arguments name words of the frame: an address and a
byte offset for each tensor, and then the symbolic sizes that the kernel asked for. The frame also holds an error flag.
`previous` is the task of this launch that last had the scratch, or -1. Generated code has no other state, so
calls can overlap.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from fusile.ir.dims import Expr, Size, ceil_divide, maximum, minimum, product, typical
from fusile.ir.dtypes import UINT8, DType
from fusile.ir.shape import Shape
from fusile.targets.cpu.codegen.function import Function
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.pointer import Pointer
from fusile.targets.cpu.codegen.tensor import Index, Lanes, Tensor
from fusile.targets.cpu.codegen.value import Operand, Value

FRAME_ERROR = 0

TASK_ELEMENTS = 8192  # a few microseconds of simple work, next to which handing out a task costs little
FMAS_PER_ELEMENT = 16  # that take as long as one element of a simple kernel
CACHE_LINE = 64


def read_sizes(first: int, count: int) -> tuple[str, list[str]]:
    """A prologue for a kernel's template, which reads further sizes from these arguments on; and their registers."""
    lines = (
        f"%argument{at} = getelementptr i64, ptr %p0, i64 {at}\n%slot{at} = load i64, ptr %argument{at}\n"
        f"%word{at} = getelementptr i64, ptr %p1, i64 %slot{at}\n%size{at} = load i64, ptr %word{at}\n"
        for at in range(first, first + count)
    )
    return "".join(lines), [f"%size{at}" for at in range(first, first + count)]


def spread_stride(length: Size, dtype: DType) -> Size:
    """At least `length` elements, in an odd number of lines, so that rows this far apart spread over the cache."""
    line = CACHE_LINE // dtype.itemsize
    return (ceil_divide(length, 2 * line) * 2 + 1) * line


def _share(cost: Size) -> Size:
    """The indices that make a task."""
    return maximum(1, TASK_ELEMENTS // maximum(cost, 1))


class Kernel(Function):
    def __init__(self, isa: Isa, shapes: Sequence[Shape]) -> None:
        super().__init__(isa)
        self._arguments, self._frame = self.pointer_parameter(), self.pointer_parameter()
        self._task, self._scratch = self.integer_parameter(), self.pointer_parameter(UINT8)
        self._previous_task = self.integer_parameter()
        self.tasks: Size = 1
        self.scratch_bytes: Size = 0
        self._shared = False
        self.sizes: dict[Expr, Value] = {}
        with self.at_entry():
            self.tensors = [self._tensor(index, shape) for index, shape in enumerate(shapes)]

    def _tensor(self, index: int, shape: Shape) -> Tensor:
        region = (self._frame + self._arguments[2 * index]).load_pointer()
        return Tensor(self, (region + self._frame[self._arguments[2 * index + 1]]).cast(shape.dtype), shape)

    @property
    def argument_count(self) -> int:
        return 2 * len(self.tensors) + len(self.sizes)

    def size(self, size: Expr) -> Value:
        """The schedule computes it."""
        if size not in self.sizes:
            with self.at_entry():
                self.sizes[size] = self._frame[self._arguments[self.argument_count]]
        return self.sizes[size]

    def scratch(self, dtype: DType, *dims: Size) -> Tensor:
        """Memory that belongs to this thread until the launch ends."""
        shape = Shape(dtype, dims)
        with self.at_entry():
            pointer: Pointer = (self._scratch + self.scratch_bytes).cast(dtype)
        self.scratch_bytes += ceil_divide(shape.bytes, CACHE_LINE) * CACHE_LINE
        return Tensor(self, pointer, shape)

    def roomy_scratch(self, dtype: DType, lanes: int, *dims: Size) -> Tensor:
        """Scratch whose rows are padded for vectors of up to `lanes`."""
        memory = self.scratch(dtype, *dims[:-1], ceil_divide(dims[-1], lanes) * lanes)
        return Tensor(self, memory.pointer, memory.shape.resized(-1, dims[-1]), roomy=True)

    def fail_if(self, condition: Value) -> None:
        """Ends the call. NumPy then runs the step again, to raise the error that explains it."""
        with self.when((condition if self.mask is None else condition & self.mask).any()):
            (self._frame + FRAME_ERROR).atomic_publish(1)
            self.finish_with()

    def unravel(self, flat: Value, dims: Sequence[Size]) -> list[Value]:
        index = []
        for dim in reversed(dims[1:]):
            index.append(flat % dim)
            flat = flat // dim
        return [flat, *reversed(index)][: len(dims)]

    def list_offsets(
        self, offsets: Tensor, first: Operand, count: Operand, dims: Sequence[Size], strides: Sequence[Size]
    ) -> None:
        """Of `count` elements of a strided tensor, from a flat index on."""
        with self.loop(count) as number:
            index = zip(self.unravel(number + first, dims), strides, strict=True)
            offsets[(number,)] = sum((at * stride for at, stride in index), self.index(0))

    @contextmanager
    def parallel(self, dims: Sequence[Size], cost: Size) -> Iterator[list[Value]]:
        """A loop over all indices, shared among the threads. `cost` is each index's, in elements.

        Inside another such loop it is a plain one, so that a kernel can run others on its part of the data.
        """
        outer, self._shared = self._shared, True
        with self.nest(dims) if outer else self._tasks(dims, cost) as index:
            yield index
        self._shared = outer

    def last_index(self, cost: Size) -> Value:
        """Before a `parallel` loop of this `cost`: the flat index that this thread took last, or one out of range."""
        return self.index(-1) if self._shared else (self._previous_task + 1) * _share(cost) - 1

    @contextmanager
    def _tasks(self, dims: Sequence[Size], cost: Size) -> Iterator[list[Value]]:
        total, share = product(dims), _share(cost)
        self.tasks = ceil_divide(total, share)
        if share == 1:
            yield self.unravel(self._task, dims)
            return
        first = self._task * share
        index = [self.var(at) for at in self.unravel(first, dims)]
        with self.loop((first + share).at_most(total), start=first):
            yield [at.value for at in index]
            carry = self.index(1)
            for at, dim in reversed(list(zip(index, dims, strict=True))):
                wraps = (following := at.value + carry).equals(dim)
                at.value, carry = wraps.select(0, following), wraps.select(1, 0)

    @contextmanager
    def nest(self, dims: Sequence[Operand]) -> Iterator[list[Value]]:
        """A loop for each dimension."""
        with ExitStack() as loops:
            yield [self.index(0) if dim == 1 else loops.enter_context(self.loop(dim)) for dim in dims]

    def vector_loop(self, length: Size, lanes: int, start: Operand = 0, stop: Operand | None = None) -> Iterator[Lanes]:
        """Covers an axis, or its part from `start` to `stop`, which are multiples of `lanes` or the axis's end.

        Use it in a `for` statement: the body is emitted once for whole vectors, and once more for a masked rest.
        """
        end = self.index(length if stop is None else stop)
        whole = end - end % lanes
        if not isinstance(length, int) or length >= lanes:
            with self.loop(whole, start=start, step=lanes) as at:
                yield Lanes(at, lanes)
        if length % lanes != 0:
            with self.when(whole < end), self.masked(self.first_lanes(end - whole, lanes)):
                yield Lanes(whole, lanes)

    def in_range(self, condition: Value, at: Lanes) -> Value:
        """For each of these indices of a vector loop, whether it is on the axis and meets the condition."""
        return condition.splat(at.count) if self.mask is None else condition & self.mask

    @contextmanager
    def indices_where(self, condition: Value, at: Lanes) -> Iterator[Value]:
        """A loop over those of these indices that are `in_range`, in order."""
        waiting = self.var(self.in_range(condition, at).bits())
        with self.forever() as leave_if:
            leave_if((bits := waiting.value).equals(0))
            waiting.value = bits & (bits - 1)
            with self.masked(None):
                yield at.start + (~bits & (bits - 1)).intrinsic("ctpop")

    def lanes_for(self, length: Size, *dtypes: DType) -> int:
        """Two registers' worth, which hides latency, unless the axis is shorter."""
        lanes = 2 * min(map(self.isa.lanes, dtypes))
        while (
            isinstance(length, int) and lanes > 1 and (lanes > length or (length % lanes and length == 3 * lanes // 2))
        ):
            lanes //= 2
        return lanes

    def elements(self, like: Tensor, *also: DType, cost: Size = 1) -> Iterator[list[Index]]:
        """All indices of `like`, in parallel and in its memory order, with one axis as `Lanes`.

        `also` are other types that the body works on. Use it in a `for` statement, as `vector_loop`.
        """
        dims, order = like.dims, like.shape.order
        long = [axis for axis in order if typical(dims[axis]) >= self.isa.lanes(like.dtype)]
        if not dims or 0 in dims:
            with self.parallel([product(dims)], 1):
                yield [0] * len(dims)
            return
        inner = long[-1] if long else max(reversed(order), key=lambda axis: typical(dims[axis]))
        outer, length = [axis for axis in order if axis != inner], dims[inner]
        lanes = self.lanes_for(length, like.dtype, *also)
        piece = max(TASK_ELEMENTS // max(typical(cost), 1) // lanes, 1) * lanes
        pieces = ceil_divide(length, piece)
        with self.parallel([*(dims[axis] for axis in outer), pieces], minimum(length, piece) * cost) as (*rows, part):
            span = (0, length) if pieces == 1 else (part * piece, (part * piece + piece).at_most(length))
            for at in self.vector_loop(length, lanes, *span):
                found: dict[int, Index] = {**dict(zip(outer, rows, strict=True)), inner: at}
                yield [found[axis] for axis in range(len(dims))]
