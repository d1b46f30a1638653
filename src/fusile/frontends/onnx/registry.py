"""The table of importers. An importer's signature is its schema.

Positional parameters take the node's inputs, and any parameter takes the attribute of its name, so one function
serves the opsets before and after an attribute became an input. The annotation says what an input is turned into:

    Value     the tensor itself
    Sizes     its integers as sizes, which may vary from call to call
    Ints      its integers, fixed for the program: for axes and ranks. Another value costs another compile.
    Constant  likewise, as an array of any type
    int       likewise, as one number; so is float

An input may be left out if it has a default, or if its annotation allows None.

A first parameter of type `Site` or `Context` receives the node's context. A function of `builder/` whose signature
happens to be the schema is registered as it is.
"""

import inspect
import sys
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, TypeVar

from fusile.builder.context import Context
from fusile.builder.value import Value, constant
from fusile.errors import FusileError
from fusile.frontends.onnx.site import Site
from fusile.ir.attributes import check_attribute
from fusile.ir.dtypes import Array
from fusile.ir.lazy import cached_property
from fusile.ir.shape import Dims

Sizes = Annotated[Dims, "sizes"]
Ints = Annotated[tuple[int, ...], "ints"]
Constant = Annotated[Array, "constant"]
Results = Value | Sequence[Value | None]

Function = TypeVar("Function", bound=Callable[..., Results])

_FROM_INPUT: dict[Any, Callable[[Site, Value], Any]] = {
    Value: lambda site, value: value,
    Sizes: Site.sizes,
    Ints: lambda site, value: tuple(map(int, site.constant(value).flat)),
    Constant: Site.constant,
    int: lambda site, value: int(site.constant(value).item()),
    float: lambda site, value: float(site.constant(value).item()),
}

# Opset 7 retired these, and none changes a result of inference.
RETIRED_HINTS = frozenset(["broadcast", "consumed_inputs", "is_test", "output_sequence"])


@dataclass(frozen=True)
class Importer:
    function: Callable[..., Results]
    since: int
    until: int

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function, eval_str=True)

    def __call__(self, site: Site, inputs: Sequence[Value | None]) -> Results:
        attributes, waiting = dict(site.node.attributes), list(inputs)
        if not site.node.domain and site.opset < 7:
            attributes = {name: value for name, value in attributes.items() if name not in RETIRED_HINTS}
        positional: list[Any] = []
        for name, parameter in self.signature.parameters.items():
            kind = _without_none(parameter.annotation)
            if name in attributes and kind is not Value:
                check_attribute(name, attributes[name], parameter.annotation)
            if kind in (Site, Context):
                positional.append(site)
            elif parameter.kind is parameter.VAR_POSITIONAL:
                if parameter.annotation is Value and None in waiting:
                    raise FusileError(f"one of its inputs {name!r} is missing")
                positional += waiting
                waiting = []
            elif parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                if (given := waiting.pop(0) if waiting else None) is not None:
                    positional.append(_FROM_INPUT[kind](site, given))
                elif name in attributes:
                    positional.append(constant(attributes.pop(name)) if kind is Value else attributes.pop(name))
                elif parameter.default is not parameter.empty:
                    positional.append(parameter.default)
                elif kind is not parameter.annotation:
                    positional.append(None)
                else:
                    raise FusileError(f"its input {name!r} is missing")
        if any(extra is not None for extra in waiting):
            raise FusileError(f"it cannot take {len(inputs)} inputs")
        try:
            arguments = self.signature.bind(*positional, **attributes)
        except TypeError as error:
            raise FusileError(f"its attributes do not fit: {error}") from None
        return self.function(*arguments.args, **arguments.kwargs)


def _without_none(annotation: Any) -> Any:
    optional = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation)[0] if optional else annotation


IMPORTERS: dict[tuple[str, str], list[Importer]] = {}


def imports(*kinds: str, since: int = 1, until: int = sys.maxsize, domain: str = "") -> Callable[[Function], Function]:
    """Registers an importer for the opsets from `since` to `until`. Of several, the later or narrower one serves."""

    def register(function: Function) -> Function:
        for kind in kinds:
            IMPORTERS.setdefault((domain, kind), []).append(Importer(function, since, until))
        return function

    return register


def find_importer(domain: str, kind: str, opset: int) -> Importer | None:
    usable = [importer for importer in IMPORTERS.get((domain, kind), []) if importer.since <= opset <= importer.until]
    return max(usable, key=lambda importer: (importer.since, -importer.until), default=None)


def refuse(**features: object) -> None:
    """Each of these inputs and attributes must be absent or zero."""
    if used := [name for name, given in features.items() if given]:
        raise FusileError(f"Fusile does not support its {' and '.join(used)}")


def import_as(site: Site, kind: str, opset: int, *inputs: Value | None, **attributes: Any) -> Value:
    """Imports the node as another of the default domain, and gives the first output."""
    importer = find_importer("", kind, opset)
    assert importer is not None
    results = importer(replace(site, node=replace(site.node, attributes=attributes)), inputs)
    result = results if isinstance(results, Value) else results[0]
    assert result is not None
    return result
