"""The operators, a family to a file. Importing a family makes its names known to `make_op`."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
