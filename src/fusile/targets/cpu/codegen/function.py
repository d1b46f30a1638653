"""A function under construction. Python's loops unroll; only `loop` and `forever` emit one."""

from __future__ import annotations

import hashlib
import itertools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from fusile.ir.dims import Expr
from fusile.ir.dtypes import INT32, INT64, DType, working_type
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.pointer import Pointer
from fusile.targets.cpu.codegen.value import Operand, Value, literal_text, type_name

SELF = "@self"  # stands for the function's name, which is a hash of its text
_NUMBER = "%#"  # marks a constant whose place a register may take


@dataclass(frozen=True)
class Code:
    """One function as LLVM IR, and the generated functions that it calls."""

    name: str
    text: str
    callees: tuple[Code, ...] = ()


@dataclass(frozen=True)
class Template:
    """A function's text, with a gap for each int64 constant but 0 and 1."""

    pieces: tuple[str, ...]
    callees: tuple[Code, ...]

    def filled(self, operands: Sequence[int | str], prologue: str = "") -> Code:
        """An operand is a constant, or a register that the instructions of the prologue set."""
        text = "".join(map(operator.add, self.pieces, (*map(str, operands), ""))).replace(
            "entry:\n", f"entry:\n{prologue}", 1
        )
        name = "fusile_" + hashlib.blake2b(text.encode(), digest_size=12).hexdigest()
        return Code(name, text.replace(SELF, f"@{name}"), self.callees)


class Variable:
    """A register that can be assigned again."""

    def __init__(self, initial: Value) -> None:
        self._like = initial
        with Function.of(initial).at_entry():
            self._slot = initial.function.emit(f"alloca {initial.type}")
        self.value = initial

    @property
    def value(self) -> Value:
        like = self._like
        return Value(like.function, like.function.emit(f"load {like.type}, ptr {self._slot}"), like.dtype, like.lanes)

    @value.setter
    def value(self, value: Value) -> None:
        self._like.function.do(f"store {value.splat(self._like.lanes)}, ptr {self._slot}")


class Function:
    """It takes the parameters in the order in which they are asked for, and returns an int64."""

    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        self.mask: Value | None = None
        """The lanes that are in range, in the last round of a vector loop."""
        self._parameters: list[Value | Pointer] = []
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, None] = {}
        self._callees: dict[Code, None] = {}
        self._numbers = itertools.count()

    @staticmethod
    def of(value: Value | Pointer) -> Function:
        assert isinstance(value.function, Function)
        return value.function

    def integer_parameter(self) -> Value:
        self._parameters.append(value := Value(self, f"%p{len(self._parameters)}", INT64))
        return value

    def pointer_parameter(self, dtype: DType = INT64) -> Pointer:
        self._parameters.append(pointer := Pointer(self, f"%p{len(self._parameters)}", dtype))
        return pointer

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def emit(self, instruction: str) -> str:
        self._lines.append(f"{(name := f'%v{next(self._numbers)}')} = {instruction}")
        return name

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Emits straight-line code at the function's start, where all later code can use its values."""
        lines, self._lines = self._lines, self._entry
        yield
        self._lines = lines

    def constant(self, number: float, dtype: DType) -> Value:
        text = literal_text(number, dtype := working_type(dtype))
        return Value(self, _NUMBER + text if dtype == INT64 and text not in ("0", "1") else text, dtype)

    def size(self, size: Expr) -> Value:
        raise TypeError("Only a kernel can use a symbolic size.")

    def index(self, operand: Operand) -> Value:
        """`operand` as an int64."""
        return self.constant(0, INT64).like(operand).convert(INT64)

    def lane_numbers(self, lanes: int, dtype: DType = INT64) -> Value:
        numbers = ", ".join(f"{type_name(dtype)} {lane}" for lane in range(lanes))
        return Value(self, f"<{numbers}>", dtype, lanes) if lanes > 1 else self.constant(0, dtype)

    def first_lanes(self, count: Value, lanes: int) -> Value:
        """A mask of the first `count` lanes."""
        return self.lane_numbers(lanes, INT32) < count.at_most(lanes).convert(INT32)

    @contextmanager
    def masked(self, mask: Value | None) -> Iterator[None]:
        outer, self.mask = self.mask, mask
        yield
        self.mask = outer

    def var(self, initial: Operand) -> Variable:
        return Variable(initial if isinstance(initial, Value) else self.index(initial))

    def call(
        self, name: str, operands: Sequence[Value | Pointer], result: str = "void", align: int | None = None
    ) -> str:
        """Calls an intrinsic or a C function. `align` is the operand whose address may be unaligned."""
        self._declarations[f"declare {result} @{name}({', '.join(operand.type for operand in operands)})"] = None
        arguments = (f"{x.type}{' align 1' * (at == align)} {x.text}" for at, x in enumerate(operands))
        instruction = f"call {result} @{name}({', '.join(arguments)})"
        if result != "void":
            return self.emit(instruction)
        self.do(instruction)
        return ""

    def invoke(self, callee: Code | Pointer, *operands: Operand | Pointer) -> Value:
        """Calls another generated function."""
        values = [operand if isinstance(operand, Pointer) else self.index(operand) for operand in operands]
        if isinstance(callee, Pointer):
            return Value(self, self.emit(f"call i64 {callee.text}({', '.join(map(str, values))})"), INT64)
        self._callees[callee] = None
        return Value(self, self.call(callee.name, values, "i64"), INT64)

    def pause(self) -> None:
        """Tells the core that it is spinning."""
        if self.isa.is_x86:
            self.call("llvm.x86.sse2.pause", [])
        else:
            self.call("llvm.aarch64.hint", [self.constant(1, INT32)])

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _jump(self, target: str, then: str) -> None:
        self._lines += [f"br label %{target}", f"{then}:"]

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, end = self._label(), self._label()
        self._lines += [f"br {condition}, label %{body}, label %{end}", f"{body}:"]
        yield
        self._jump(end, end)

    @contextmanager
    def forever(self) -> Iterator[Callable[[Value], None]]:
        """A loop. It yields a function that leaves the loop if a condition holds."""
        top, end = self._label(), self._label()

        def leave_if(condition: Value) -> None:
            rest = self._label()
            self._lines += [f"br {condition}, label %{end}, label %{rest}", f"{rest}:"]

        self._jump(top, top)
        yield leave_if
        self._jump(top, end)

    @contextmanager
    def loop(self, stop: Operand, *, start: Operand = 0, step: Operand = 1) -> Iterator[Value]:
        """`for i in range(start, stop, step)`, with a positive step."""
        counter = self.var(self.index(start))
        with self.forever() as leave_if:
            at = counter.value
            leave_if(at >= stop)
            yield at
            counter.value = at + step

    def finish_with(self, result: Operand = 0) -> None:
        self._lines += [f"ret {self.index(result)}", f"{self._label()}:"]

    def code(self) -> Code:
        template, numbers = self.template()
        return template.filled(numbers)

    def template(self) -> tuple[Template, tuple[int, ...]]:
        """And the constants that belong in its gaps."""
        lines = "\n".join([*self._entry, *self._lines, "ret i64 0"])
        header = f"define i64 {SELF}({', '.join(map(str, self._parameters))}) nounwind #0"
        tuning = f'"tune-cpu"="{self.isa.tuned_for}"' * bool(self.isa.tuned_for)
        attributes = f'attributes #0 = {{ "min-legal-vector-width"="{8 * self.isa.vector_bytes}" {tuning}}}'
        text = "\n".join([*self._declarations, f"{header} {{\nentry:\n{lines}\n}}", attributes])
        parts = re.split(rf"{_NUMBER}(-?\d+)", text)
        return Template(tuple(parts[::2]), tuple(self._callees)), tuple(map(int, parts[1::2]))
