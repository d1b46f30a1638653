"""The table of importers. An importer's signature follows its operator's schema.

Positional parameters take the schema's arguments in their order, with its defaults, and keyword-only ones take those
of their names. Arguments that are left over must not matter: a layout, a device, or what the result's type and sizes
already tell. A first parameter called `site` receives the node's context.

An argument that does not fit its annotation, such as a symbolic size for an `int`, makes the node a host step. So does
any other FusileError. Results are converted and reshaped to what tracing found, and a result that is None must be
unused.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from fusile.builder.value import Value
from fusile.frontends.torch.site import Site
from fusile.ir.attributes import check_attribute

Ints = tuple[int, ...]
Results = Value | Sequence[Value | None]
Function = TypeVar("Function", bound=Callable[..., Results])


@dataclass(frozen=True)
class Importer:
    function: Callable[..., Results]
    parameters: Sequence[inspect.Parameter]

    def __call__(self, site: Site, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Results:
        given = {
            each.name: _frozen(args[at] if at < len(args) else kwargs.get(each.name, each.default_value))
            for at, each in enumerate(site.node.target._schema.arguments)
        }
        in_order = iter([site] * (self.parameters[0].name == "site") + list(given.values()))
        positional, named = [], {}
        for parameter in self.parameters:
            by_name = parameter.kind is parameter.KEYWORD_ONLY
            value = given.get(parameter.name, parameter.default) if by_name else next(in_order, parameter.default)
            check_attribute(parameter.name, value, parameter.annotation)
            if by_name:
                named[parameter.name] = value
            else:
                positional.append(value)
        return self.function(*positional, **named)


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


IMPORTERS: dict[Any, Importer] = {}  # by overload


def imports(*names: str) -> Callable[[Function], Function]:
    """A name is an operator's and an overload's, as in `add.Tensor`. That of the default overload is left out."""

    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters.values()
        importer = Importer(function, [each.replace(annotation=_or_any(each.annotation)) for each in parameters])
        for name in names:
            namespace, _, name = name.rpartition("::")
            packet, _, overload = name.partition(".")
            IMPORTERS[getattr(getattr(getattr(torch.ops, namespace or "aten"), packet), overload or "default")] = (
                importer
            )
        return function

    return register


def _or_any(annotation: Any) -> Any:
    return Any if annotation is inspect.Parameter.empty else annotation
