"""Triton functions, written line by line. No name from a model enters their text.

Whatever may change from call to call is read from device memory, so that a captured graph stays valid: symbolic sizes,
the number of programs that have work, and addresses that move. The argument is then the address of that word.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from fusile.ir.dims import Size, ceil_divide, floor_divide, product, terms_of
from fusile.ir.dtypes import BFLOAT16, FLOAT32, INT8, INT32, INT64, DType, as_dtype, working_type
from fusile.ir.shape import Shape
from fusile.targets.gpu.codegen import float8
from fusile.targets.gpu.codegen.arch import Arch
from fusile.targets.gpu.codegen.value import FLOAT8_TYPES, TYPES, Index, Value, constant, stored_type

_LINE_BYTES, _MOST_PREFETCHED = 128, 1 << 23
_UINT16, _UINT32 = as_dtype("uint16"), as_dtype("uint32")


class Pointer(NamedTuple):
    name: str
    dtype: DType
    aligned: bool = True  # to 16 bytes, which lets a thread move that many at once
    moves: bool = False


def _word(name: str) -> Pointer:
    return Pointer(f"{name}_word", INT64, aligned=False)


@dataclass(frozen=True)
class Code:
    """All that Triton needs to compile a function."""

    name: str
    text: str
    arguments: tuple[Pointer, ...]  # for the kernel's pointers, and then for its sizes
    warps: int
    stages: int


class Phase(NamedTuple):
    """One of a kernel's launches. Most kernels have only one."""

    code: Code
    programs: Size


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
        self.weights: Mapping[Pointer, Shape] = {}
        """To be brought into the cache while the kernel waits for those before it."""
        self.program_count: Size = 1
        self._bodies: list[tuple[list[str], Size]] = []
        self._depth, self._names = 1, 0

    def programs(self, *counts: Size) -> list[Index]:
        """Begins a phase with a program for each combination, and gives this one's. Neighbours differ in the last.

        A phase sees all that earlier ones have stored, and none of their values.
        """
        self.program_count = product(counts)
        self._bodies.append(([], self.program_count))
        for pointer, shape in self.weights.items() if self.arch.prefetches and len(self._bodies) == 1 else ():
            if shape.packed and isinstance(shape.bytes, int) and 0 < shape.bytes <= _MOST_PREFETCHED:
                self._prefetch(pointer, shape.bytes)
        if self.arch.overlaps_launches:  # an idle program waits too, since the next kernel waits only for this one
            self.emit("tl.extra.cuda.gdc_wait()")
            self.emit("tl.extra.cuda.gdc_launch_dependents()")
        program = self.let(Value("tl.program_id(0)", INT32).to(self.index_type), "program")
        if not isinstance(self.program_count, int):
            with self.when(program >= self.index(self.program_count)):
                self.emit("return")
        return [at if isinstance(at, int) else self.let(at, "tile") for at in self.unflattened(program, counts)]

    def _prefetch(self, pointer: Pointer, size: int) -> None:
        """The programs share the lines among them."""
        lines, batch = math.ceil(size / _LINE_BYTES), 128
        with self._nested(f"for first in range(tl.program_id(0) * {batch}, {lines}, tl.num_programs(0) * {batch}):"):
            offsets = f"tl.minimum(first + tl.arange(0, {batch}), {lines - 1}) * {_LINE_BYTES}"
            operands = f"'=r,l', [{pointer.name}.to(tl.int64) + {offsets}], tl.int32"
            self.emit(f"tl.inline_asm_elementwise('prefetch.global.L2 [$1]; // $0', {operands}, is_pure=False, pack=1)")

    def phases(self, name: str, warps: int, stages: int) -> tuple[Phase, ...]:
        """All take the same arguments."""
        sizes = [size.text for size in self.sizes.values()]
        arguments = (*(_word(x.name) if x.moves else x for x in self.pointers), *map(_word, sizes))
        head = [f"def {name}({', '.join(argument.name for argument in arguments)}):"]
        # Only a copy writes the words, and no kernel overlaps a copy, so they can be read before the wait.
        head += [f"    {size} = tl.load({_word(size).name}).to({TYPES[self.index_type]})" for size in sizes]
        for x in self.pointers:
            if x.moves:
                kind = TYPES[stored_type(x.dtype)]
                address = f"tl.load({_word(x.name).name}).to(tl.pointer_type({kind}))"
                head.append(f"    {x.name} = {f'tl.multiple_of({address}, 16)' if x.aligned else address}")
        return tuple(
            Phase(Code(name, "\n".join([*head, *lines, ""]), arguments, warps, stages), programs)
            for lines, programs in self._bodies
        )

    def emit(self, line: str) -> None:
        self._bodies[-1][0].append("    " * self._depth + line)

    def _name(self, hint: str) -> str:
        self._names += 1
        return f"{hint}{self._names}"

    def let(self, value: Value, hint: str = "v") -> Value:
        """Computes `value` here, once."""
        self.emit(f"{(name := self._name(hint))} = {value}")
        return Value(name, value.dtype)

    def variable(self, start: Value, hint: str) -> Variable:
        return Variable(self, start, hint)

    def pointer(self, dtype: DType, aligned: bool, moves: bool) -> Pointer:
        self.pointers.append(Pointer(f"tensor{len(self.pointers)}", dtype, aligned, moves))
        return self.pointers[-1]

    def scratch_pointer(self, name: str, dtype: DType, elements: Size, aligned: bool) -> Pointer:
        if name not in self.scratch:
            self.scratch[name] = elements * dtype.itemsize
            self.pointers.append(Pointer(name, dtype, aligned))
        return Pointer(name, dtype, aligned)

    def index(self, size: Size) -> Index:
        """A symbolic size's constant factor stays in the text, where it proves alignment."""
        if isinstance(size, int):
            return size
        factor = math.gcd(*(factor for _, factor in terms_of(size)))
        rest = floor_divide(size, factor)
        return self.sizes.setdefault(rest, Value(f"size{len(self.sizes)}", self.index_type)) * factor

    def typed(self, index: Index) -> Value:
        return constant(index, self.index_type) if isinstance(index, int) else index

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

    def shared_loop(self, steps: Size, splits: int, split: Index) -> AbstractContextManager[Index]:
        """A loop over one of `splits` even shares of the steps. The last shares may be short, or empty."""
        share = ceil_divide(steps, splits)
        start, end = split * self.index(share), (split + 1) * self.index(share)
        if share * splits != steps:
            end = self.typed(end).call("tl.minimum", self.index(steps))
        return self.loop(start, end)

    def when(self, condition: Value) -> AbstractContextManager[None]:
        return self._nested(f"if {condition}:")

    def repeat(self, condition: Value) -> AbstractContextManager[None]:
        return self._nested(f"while {condition}:")

    def narrowed(self, value: Value, dtype: DType) -> Value:
        """`value` in `dtype` itself, for memory or the matrix units."""
        value = value.to(working_type(dtype)) if value.dtype != dtype else value
        if value.dtype != dtype and dtype in FLOAT8_TYPES:
            return self.let(float8.encoded(self.let(value), dtype))
        if (value.dtype, dtype) == (FLOAT32, BFLOAT16) and self.arch.interpreted:  # the interpreter truncates
            bits = (value := self.let(value)).bits_as(_UINT32)
            nearest = value.is_nan().select(0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
            return nearest.to(_UINT16).bits_as(BFLOAT16)
        return value.to(dtype)

    def widened(self, value: Value) -> Value:
        """Arithmetic on narrow floats is done in float32."""
        if value.dtype in FLOAT8_TYPES:
            return float8.decoded(value).to(FLOAT32)
        if value.dtype == BFLOAT16 and self.arch.interpreted:
            return (value.bits_as(_UINT16).to(_UINT32) << 16).bits_as(FLOAT32)
        return value.to(working_type(value.dtype))

    def rounded(self, value: Value, dtype: DType) -> Value:
        return self.widened(self.narrowed(value, dtype))

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        """`total + a @ b`. Floats of up to 32 bits, and int8 into int32, go to `dot`, which finds the matrix units."""
        if (a.dtype, total.dtype) == (INT8, INT32):
            return Value(f"tl.dot({a}, {b}, {total}, out_dtype=tl.int32)", INT32)
        if a.dtype in FLOAT8_TYPES and self.arch.is_nvidia_from(89):
            operands = ", ".join(f"{x}.to({FLOAT8_TYPES[x.dtype]}, bitcast=True)" for x in (a, b))
            # Hopper's units sum in fewer bits than float32's, so each of their results is added outside them.
            return Value(f"tl.dot({operands}, {total}, max_num_imprecise_acc=32)", FLOAT32)
        if a.dtype in FLOAT8_TYPES:  # the units of gfx942 take other floats than ONNX's usual ones
            a, b = (float8.decoded(self.let(x)) for x in (a, b))
        if total.dtype != FLOAT32:
            products = f"{a}[:, :, None] * {b}[None, :, :]"
            return total + Value(f"tl.sum({products}, 1, dtype={TYPES[total.dtype]})", total.dtype)
        if a.dtype == BFLOAT16 and self.arch.interpreted:
            a, b = self.widened(a), self.widened(b)
        return Value(f"tl.dot({a}, {b}, {total}, input_precision={'tf32' if self.tf32 else 'ieee'!r})", FLOAT32)
