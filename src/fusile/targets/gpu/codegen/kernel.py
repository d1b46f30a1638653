"""One Triton function, written line by line. No name from a model enters its text."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from fusile.ir.dims import Size, floor_divide, product, terms_of
from fusile.ir.dtypes import BFLOAT16, FLOAT32, INT32, DType, as_dtype, working_type
from fusile.ir.shape import Shape
from fusile.targets.gpu.codegen.arch import Arch
from fusile.targets.gpu.codegen.value import TYPES, Index, Value, constant

_LINE_BYTES, _MOST_PREFETCHED = 128, 1 << 23
_UINT16, _UINT32 = as_dtype("uint16"), as_dtype("uint32")


class Pointer(NamedTuple):
    name: str
    dtype: DType
    aligned: bool = True  # to 16 bytes, which lets a thread move that many at once


@dataclass(frozen=True)
class Code:
    """All that Triton needs to compile a kernel. Its arguments are the pointers, and then the sizes."""

    name: str
    text: str
    pointers: tuple[Pointer, ...]
    sizes: tuple[str, ...]
    index_type: DType
    warps: int
    stages: int


class Variable:
    """A value that a loop changes. It must keep its type and its block size."""

    def __init__(self, kernel: "Kernel", start: Value, hint: str) -> None:
        self._kernel, self._current = kernel, kernel.let(start, hint)

    @property
    def value(self) -> Value:
        return self._current

    @value.setter
    def value(self, new: Value) -> None:
        self._kernel.emit(f"{self._current} = {new}")


class Kernel:
    def __init__(self, arch: Arch, index_type: DType = INT32, tf32: bool = False) -> None:
        self.arch, self.index_type, self.tf32 = arch, index_type, tf32
        self.pointers: list[Pointer] = []
        self.sizes: dict[Size, Value] = {}
        self.scratch: dict[str, Size] = {}
        """The bytes that the launcher supplies for each pointer after the tensors'."""
        self.program_count: Size = 1
        self._lines: list[str] = []
        self._depth, self._names = 1, 0

    def await_earlier_kernels(self, weights: Mapping[Pointer, Shape]) -> None:
        """Every kernel begins so. One that starts early has its `weights` brought into the cache while it waits."""
        if not self.arch.overlaps_launches:
            return
        for pointer, shape in weights.items():
            if shape.packed and isinstance(shape.bytes, int) and 0 < shape.bytes <= _MOST_PREFETCHED:
                self._prefetch(pointer, shape.bytes)
        self.emit("tl.extra.cuda.gdc_wait()")
        self.emit("tl.extra.cuda.gdc_launch_dependents()")

    def _prefetch(self, pointer: Pointer, size: int) -> None:
        """The programs share the lines among them."""
        lines, batch = math.ceil(size / _LINE_BYTES), 128
        with self._nested(f"for first in range(tl.program_id(0) * {batch}, {lines}, tl.num_programs(0) * {batch}):"):
            offsets = f"tl.minimum(first + tl.arange(0, {batch}), {lines - 1}) * {_LINE_BYTES}"
            operands = f"'=r,l', [{pointer.name}.to(tl.int64) + {offsets}], tl.int32"
            self.emit(f"tl.inline_asm_elementwise('prefetch.global.L2 [$1]; // $0', {operands}, is_pure=False, pack=1)")

    def code(self, name: str, warps: int, stages: int) -> Code:
        sizes = tuple(map(str, self.sizes.values()))
        head = f"def {name}({', '.join([*(pointer.name for pointer in self.pointers), *sizes])}):"
        return Code(
            name, "\n".join([head, *self._lines, ""]), tuple(self.pointers), sizes, self.index_type, warps, stages
        )

    def emit(self, line: str) -> None:
        self._lines.append("    " * self._depth + line)

    def _name(self, hint: str) -> str:
        self._names += 1
        return f"{hint}{self._names}"

    def let(self, value: Value, hint: str = "v") -> Value:
        """Computes `value` here, once."""
        self.emit(f"{(name := self._name(hint))} = {value}")
        return Value(name, value.dtype)

    def variable(self, start: Value, hint: str) -> Variable:
        return Variable(self, start, hint)

    def pointer(self, dtype: DType, aligned: bool = True) -> Pointer:
        self.pointers.append(Pointer(f"tensor{len(self.pointers)}", dtype, aligned))
        return self.pointers[-1]

    def scratch_pointer(self, name: str, dtype: DType, elements: Size) -> Pointer:
        if name not in self.scratch:
            self.scratch[name] = elements * dtype.itemsize
            self.pointers.append(Pointer(name, dtype))
        return Pointer(name, dtype)

    def index(self, size: Size) -> Index:
        """A symbolic size is an argument. Its constant factor stays in the text, where it proves alignment."""
        if isinstance(size, int):
            return size
        factor = math.gcd(*(factor for _, factor in terms_of(size)))
        rest = floor_divide(size, factor)
        return self.sizes.setdefault(rest, Value(f"size{len(self.sizes)}", self.index_type)) * factor

    def typed(self, index: Index) -> Value:
        return constant(index, self.index_type) if isinstance(index, int) else index

    def programs(self, *counts: Size) -> list[Index]:
        """Launches a program for each combination, and gives this one's. Neighbours differ in the last."""
        self.program_count = product(counts)
        program = self.let(Value("tl.program_id(0)", INT32).to(self.index_type), "program")
        return [at if isinstance(at, int) else self.let(at, "tile") for at in self.unflattened(program, counts)]

    def unflattened(self, flat: Index, sizes: Sequence[Size]) -> list[Index]:
        """The coordinates of a position in row-major order."""
        coordinates: list[Index] = []
        for axis in reversed(range(len(sizes))):
            if sizes[axis] in (0, 1) or all(size == 1 for size in sizes[:axis]):
                coordinates.insert(0, 0 if sizes[axis] in (0, 1) else flat)
            else:
                size = self.index(sizes[axis])
                coordinates.insert(0, flat % size)
                flat = flat // size
        return coordinates

    def lanes(self, count: int, axis: int) -> Value:
        """0, 1, 2 and so on, along one of a block's two axes."""
        return Value(f"tl.arange(0, {count})[{('None, :' if axis else ':, None')}]", INT32).to(self.index_type)

    @contextmanager
    def _nested(self, head: str) -> Iterator[None]:
        self.emit(head)
        self._depth += 1
        yield
        self._depth -= 1

    @contextmanager
    def loop(self, start: Index, end: Index) -> Iterator[Index]:
        if isinstance(start, int) and end == start + 1:
            yield start
            return
        with self._nested(f"for {(step := self._name('step'))} in range({start}, {end}):"):
            yield self.let(Value(f"tl.cast({step}, tl.{self.index_type})", self.index_type), "step")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self._nested(f"if {condition}:"):
            yield

    def narrowed(self, value: Value, dtype: DType) -> Value:
        """`value` in `dtype` itself, for memory or the matrix units."""
        value = value.to(working_type(dtype)) if value.dtype != dtype else value
        if (value.dtype, dtype) == (FLOAT32, BFLOAT16) and self.arch.interpreted:  # the interpreter truncates
            bits = (value := self.let(value)).bits_as(_UINT32)
            nearest = value.is_nan().select(0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
            return nearest.to(_UINT16).bits_as(BFLOAT16)
        return value.to(dtype)

    def widened(self, value: Value) -> Value:
        """Arithmetic on 16-bit floats is done in float32."""
        if value.dtype == BFLOAT16 and self.arch.interpreted:
            return (value.bits_as(_UINT16).to(_UINT32) << 16).bits_as(FLOAT32)
        return value.to(working_type(value.dtype))

    def rounded(self, value: Value, dtype: DType) -> Value:
        return self.widened(self.narrowed(value, dtype))

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        """`total + a @ b`. Floats of up to 32 bits go to Triton's `dot`, which finds the matrix units."""
        if total.dtype != FLOAT32:
            products = f"{a}[:, :, None] * {b}[None, :, :]"
            return total + Value(f"tl.sum({products}, 1, dtype={TYPES[total.dtype]})", total.dtype)
        if a.dtype == BFLOAT16 and self.arch.interpreted:
            a, b = self.widened(a), self.widened(b)
        return Value(f"tl.dot({a}, {b}, {total}, input_precision={'tf32' if self.tf32 else 'ieee'!r})", FLOAT32)
