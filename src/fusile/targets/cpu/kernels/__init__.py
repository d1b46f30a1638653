"""The kernels, a family to a file. Every file here is loaded, and registers its kernels with `@kernel`."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
