"""Operators that users write in Python."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dtypes import Array
from fusile.ir.inputs import DeviceArray
from fusile.ir.op import FACTORIES, Op, all_factories
from fusile.ir.shape import Shape

Result = TypeVar("Result", bound=Array | DeviceArray)


@dataclass(frozen=True)
class Context:
    """What `CustomOp.compute` may know about its call."""

    attributes: Mapping[str, Any] = field(default_factory=dict)  # from `make_op`, or from the ONNX node


class CustomOp(ABC):
    """Subclass this, pass an instance to `register_op`, and use it through `make_op(name)`."""

    name: str
    runs_on_offload_target: bool = False

    @abstractmethod
    def compute_shape(self, inputs: list[Shape]) -> Shape:
        """The result's shape. Raise an exception to refuse the operands."""

    @abstractmethod
    def compute(self, context: Context, shape: Shape, inputs: list[Any]) -> Any:
        """The result. Operands are read-only, but for allocations and the one that `output_alias` names."""

    def output_alias(self, inputs: list[Shape]) -> Sequence[int]:
        """The index of the operand that `compute` overwrites and returns, if any."""
        return []


@dataclass(frozen=True)
class Custom(Op):
    """A `CustomOp` in the IR."""

    definition: CustomOp
    settings: tuple[tuple[str, Any], ...] = ()
    pure = False

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def given_attributes(self) -> dict[str, Any]:
        return dict(self.settings)

    def infer(self, *inputs: Shape) -> Shape:
        """`add_instruction` names the operator and the method when this fails."""
        try:
            shape = self.definition.compute_shape([operand.as_standard() for operand in inputs])
        except Exception as error:
            raise FusileError(str(error) or repr(error)) from error
        if not isinstance(shape, Shape):
            raise FusileError(f"it must return a Shape, not {shape!r}")
        return shape.as_standard()

    def evaluate(self, *inputs: Array) -> Array:
        shapes = [Shape.of(x) for x in inputs]
        aliases = self.overwritable(*shapes)
        operands = [
            x.copy() if at in aliases and not x.flags.writeable else np.asarray(x, order="C")
            for at, x in enumerate(inputs)
        ]
        result = self.computed(shapes, operands, _as_array)
        # Any other array may be one that the operator keeps, and writes again in its next call.
        return result if any(np.may_share_memory(result, x) for x in inputs) else result.copy()

    def computed(self, shapes: Sequence[Shape], operands: list[Any], received: Callable[[object], Result]) -> Result:
        """What the user's `compute` returns, once it has been `received` and checked."""
        with self._blamed("compute_shape"):
            shape = self.infer(*shapes)
        with self._blamed("compute"):
            result = received(self.definition.compute(Context(dict(self.settings)), shape, operands))
            if (found := Shape(result.dtype, result.shape)) != Shape(shape.dtype, shape.dims):
                raise FusileError(f"it returned {found}, but compute_shape promised {shape}")
        return result

    def accepts(self, *inputs: Shape) -> bool:
        return all(shape.standard for shape in inputs)

    def overwritable(self, *inputs: Shape) -> Iterable[int]:
        with self._blamed("output_alias"):
            aliases = list(self.definition.output_alias([shape.as_standard() for shape in inputs]))
            if len(aliases) > 1:
                raise FusileError(f"Fusile only supports one output_alias, not {aliases}")
            return [range(len(inputs))[alias] for alias in aliases]

    @contextmanager
    def _blamed(self, method: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise FusileError(f"Error in {method} of: {self.name}: {str(error) or repr(error)}") from error


def _as_array(result: object) -> Array:
    if not isinstance(result, np.ndarray | np.generic):
        raise FusileError(f"it must return an array, not {type(result).__name__}")
    return np.asarray(result)


_REGISTERED: set[str] = set()


def register_op(definition: CustomOp) -> None:
    """Makes `make_op` and ONNX nodes find `definition` by its name. It replaces an earlier one of that name."""
    name = getattr(definition, "name", None)
    if not isinstance(definition, CustomOp) or not isinstance(name, str) or not name:
        raise FusileError("register_op takes an instance of a CustomOp subclass that has a name.")
    if name in all_factories() and name not in _REGISTERED:
        raise FusileError(f"{name!r} is the name of a built-in operator.")
    _REGISTERED.add(name)
    FACTORIES[name] = lambda **settings: Custom(definition, tuple(sorted(settings.items())))


def is_registered(name: str) -> bool:
    return name in _REGISTERED


def registered_names() -> list[str]:
    return sorted(_REGISTERED)
