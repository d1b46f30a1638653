"""The base of all operators, and the instruction that calling one makes."""

from __future__ import annotations

import dataclasses
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, NamedTuple, Protocol, Self, get_type_hints, runtime_checkable

from fusile.errors import FusileError
from fusile.ir.attributes import check_attribute
from fusile.ir.capacity import check_addressable
from fusile.ir.dims import Dim, Expr, Size, Symbol, substitute
from fusile.ir.dtypes import DType
from fusile.ir.guards import Guard
from fusile.ir.lazy import cached_property
from fusile.ir.region import Region
from fusile.ir.shape import Dims, Shape, TupleShape

FACTORIES: dict[str, Callable[..., Op]] = {}  # of the operators that have been imported so far
CATALOGUES: list[Callable[[], None]] = []  # each imports more


def all_factories() -> dict[str, Callable[..., Op]]:
    for import_more in CATALOGUES:
        import_more()
    return FACTORIES


@dataclass(frozen=True)
class Op:
    """An operator. Its fields are its attributes, and being frozen makes it comparable.

    The methods that are declared with `*inputs` take one argument for each operand. A subclass spells them out.
    """

    mnemonic: ClassVar[str]
    pure: ClassVar[bool] = True  # may be merged with an equal instruction, and folded

    def __init_subclass__(cls, name: str = "") -> None:
        if name:
            cls.mnemonic = name
            FACTORIES[name] = cls

    @property
    def name(self) -> str:
        return self.mnemonic

    def __call__(self, *inputs: Instruction) -> Instruction:
        """An instruction that belongs to no module yet."""
        return Instruction(self, inputs)

    def infer(self, *inputs: Any, **_: Any) -> Shape:
        """The result's shape. Raises FusileError for types, ranks or attributes that do not fit."""
        raise NotImplementedError

    def requires(self, *inputs: Any, **_: Any) -> Iterable[Guard]:
        """What the operands' sizes must satisfy. A guard that cannot be decided is checked at each call."""
        return ()

    def evaluate(self, *inputs: Any, **_: Any) -> Any:
        """The meaning, in NumPy. Symbolic attributes have their values by now."""
        raise NotImplementedError

    def flops(self, result: Shape, *inputs: Any, **_: Any) -> Size:
        return 0

    def accepts(self, *inputs: Any, **_: Any) -> bool:
        """Whether operands in these layouts can be read where they lie."""
        return True

    def view_of(self, *inputs: Any, **_: Any) -> int | None:
        """The operand whose memory the result shows, unchanged."""
        return None

    def offset(self, viewed: Shape) -> Size:
        """How many elements after the viewed operand's first one the view begins."""
        return 0

    @property
    def writes_into(self) -> int | None:
        """The operand that is overwritten with the result, or with the last of several."""
        return None

    @property
    def result_count(self) -> int:
        """How many tensors a kernel for it writes. If several, its shape is a tuple of theirs."""
        return 1

    def overwritable(self, *inputs: Any, **_: Any) -> Iterable[int]:
        """The operands whose memory could take the result, if they have its layout."""
        return ()

    def forward_region(self, operand: int, region: Region, inputs: Sequence[Shape]) -> Region:
        """A region of the result that holds all that `region` of an operand can affect."""
        return Region.whole(self.infer(*inputs).dims)

    def backward_region(self, operand: int, region: Region, inputs: Sequence[Shape]) -> Region:
        """A region of an operand that holds all that `region` of the result depends on."""
        return Region.whole(inputs[operand].dims)

    @property
    def binds(self) -> tuple[Dim, ...]:
        """The symbols that get their values when this operator runs."""
        return ()

    @property
    def essential(self) -> bool:
        """Whether an instruction must stay although nothing reads it."""
        return bool(self.binds)

    @property
    def attributes(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __getstate__(self) -> dict[str, Any]:
        """Without what has been cached."""
        return self.attributes

    @property
    def given_attributes(self) -> dict[str, Any]:
        """The attributes that differ from their defaults."""
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        return {
            key: value
            for key, value in self.attributes.items()
            if type(value) is not type(defaults[key]) or value != defaults[key]
        }

    def normalized(self, *inputs: Shape) -> Self:
        """This operator with `axis` and `axes` counted from the first operand's front."""
        changes: dict[str, Any] = {}
        if inputs and "axis" in vars(self):
            changes["axis"] = normalize_axis(vars(self)["axis"], inputs[0].rank)
        if inputs and "axes" in vars(self):
            changes["axes"] = normalize_axes(vars(self)["axes"], inputs[0].rank)
        return dataclasses.replace(self, **changes) if changes else self

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        """The symbols in the attributes."""
        return frozenset().union(*(getattr(leaf, "symbols", ()) for leaf in leaves(tuple(self.attributes.values()))))

    def substituted(self, values: Mapping[str, Size]) -> Self:
        """This operator with the named symbols replaced, but for those that it binds itself."""
        if not values:
            return self
        names = {symbol.name for symbol in self.symbols} - {dim.name for dim in self.binds}
        values = {name: values[name] for name in names if name in values}
        if not values:
            return self
        return dataclasses.replace(self, **{key: _substituted(old, values) for key, old in self.attributes.items()})


class Transfer(Op):
    """An operator whose result is its first operand, in another memory."""

    pure = False


@dataclass(frozen=True)
class Wrapper(Op):
    """An operator that tells how another one is run. It is spelled `wrapper.inner`."""

    op: Op

    @property
    def name(self) -> str:
        return f"{self.mnemonic}.{self.op.name}"

    @property
    def binds(self) -> tuple[Dim, ...]:
        return self.op.binds

    @property
    def result_count(self) -> int:
        return self.op.result_count


class Origin(NamedTuple):
    """A node of the user's model."""

    kind: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} node {self.name!r}"


@runtime_checkable
class Listing(Protocol):
    """A module, as far as those that do not edit it know it."""

    parameters: dict[str, Instruction]

    @property
    def explicit_guards(self) -> list[Guard]: ...
    def __iter__(self) -> Iterator[Instruction]: ...


class Instruction:
    """An operator applied to the results of other instructions. It also stands for its own result.

    A new instruction belongs to no module, so a rewrite can build a candidate without any effect.
    """

    __match_args__ = ("op", "inputs")
    __slots__ = ("_module", "_next", "_previous", "guards", "inputs", "op", "origins", "readers", "shape")
    _next: Instruction
    _previous: Instruction

    def __init__(self, op: Op, inputs: Iterable[Instruction] = ()) -> None:
        self.inputs = tuple(inputs)
        shapes = self.input_shapes
        try:
            self.op = op.normalized(*shapes)
            self.shape = self.op.infer(*shapes)
        except TypeError:
            _check_operand_count(op, shapes)
            raise
        check_addressable(self.shape)
        self.guards = [guard for guard in self.op.requires(*shapes) if is_undecided(guard)]
        self.readers: dict[Instruction, None] = {}  # an ordered set
        self.origins: tuple[Origin, ...] = ()
        self.module = None

    @property
    def module(self) -> Listing | None:
        """A weak link, so that a module goes when its owner does."""
        return self._module() if self._module else None

    @module.setter
    def module(self, module: Listing | None) -> None:
        self._module: weakref.ref[Listing] | None = None if module is None else weakref.ref(module)

    @property
    def input_shapes(self) -> list[Shape]:
        return [operand.shape for operand in self.inputs]

    @property
    def result_shapes(self) -> tuple[Shape, ...]:
        """Of each tensor that a kernel for it writes."""
        return self.shape.parts if isinstance(self.shape, TupleShape) and self.op.result_count > 1 else (self.shape,)

    @property
    def dims(self) -> Dims:
        return self.shape.dims

    @property
    def dtype(self) -> DType:
        return self.shape.dtype

    @property
    def viewed(self) -> Instruction | None:
        """The operand that this instruction is a view of."""
        index = self.op.view_of(*self.input_shapes)
        return None if index is None else self.inputs[index]

    @property
    def aliased(self) -> Instruction | None:
        """The operand whose memory holds this instruction's result, as a view or by being overwritten."""
        return self.viewed if self.op.writes_into is None else self.inputs[self.op.writes_into]

    def reading(self, *inputs: Instruction, op: Op | None = None) -> Instruction:
        """A new instruction with these origins, on other operands or with another operator."""
        twin = Instruction(op or self.op, inputs)
        twin.origins = self.origins
        return twin

    def describe(self) -> str:
        """What an error message calls this instruction."""
        return str(self.origins[0]) if self.origins else (self.op.op if isinstance(self.op, Wrapper) else self.op).name

    def __repr__(self) -> str:
        return f"<{self.op.name}: {self.shape}>"


def _check_operand_count(op: Op, shapes: Sequence[Shape]) -> None:
    try:
        inspect.signature(op.infer).bind(*shapes)
    except TypeError as error:
        raise FusileError(f"it cannot take {len(shapes)} operands: {error}") from None


def is_undecided(guard: Guard) -> bool:
    verdict = guard.verdict()
    if verdict is False:
        raise FusileError(guard.explain().rstrip("."))
    return verdict is None


def leaves(value: Any) -> Iterator[Any]:
    """The items of an attribute, through nested tuples."""
    if isinstance(value, tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def _substituted(value: Any, values: Mapping[str, Size]) -> Any:
    if isinstance(value, tuple):
        return tuple(_substituted(item, values) for item in value)
    if isinstance(value, Expr):
        return substitute(value, values)
    return value.substituted(values) if hasattr(value, "substituted") else value


def normalize_axis(axis: int, rank: int) -> int:
    if not isinstance(axis, int) or not -rank <= axis < rank:
        raise FusileError(f"axis {axis!r} is outside a tensor of rank {rank}")
    return axis % rank


def normalize_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    found = tuple(normalize_axis(axis, rank) for axis in axes)
    if len(set(found)) != len(found):
        raise FusileError(f"the axes {list(found)} hold one twice")
    return found


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


_annotations = cache(get_type_hints)


def make_op(name: str, /, **attributes: Any) -> Op:
    """The operator called `name`, built in or registered, with the given attributes."""
    prefix, _, inner = str(name).partition(".")
    factories = all_factories()
    factory = factories.get(name) or factories.get(prefix)
    wraps = isinstance(factory, type) and issubclass(factory, Wrapper)
    if factory is None or wraps == (name in factories):
        raise FusileError(f"There is no operator {name!r}. A custom one needs `fusile.register_op` first.")
    attributes = {key: _frozen(value) for key, value in attributes.items()}
    if wraps:
        own = {field.name for field in dataclasses.fields(factory)}  # type: ignore[arg-type]
        wrapped = make_op(inner, **{key: attributes.pop(key) for key in list(attributes) if key not in own})
        attributes["op"] = wrapped
    if isinstance(factory, type):
        for key, annotation in _annotations(factory).items():
            if key in attributes:
                try:
                    check_attribute(key, attributes[key], annotation)
                except FusileError as error:
                    raise FusileError(f"Operator {name!r}: {error}.") from None
    try:
        return factory(**attributes)
    except TypeError as error:
        raise FusileError(f"Operator {name!r} has other attributes: {str(error).partition('() ')[2]}.") from None
