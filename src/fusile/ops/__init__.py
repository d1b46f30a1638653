"""The operators, a family to a file. A start from saved code imports only the families that it uses."""

import importlib
import pkgutil
from functools import cache

from fusile.ir.op import CATALOGUES


@cache
def _import_families() -> None:
    for family in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{family.name}")


CATALOGUES.append(_import_families)
