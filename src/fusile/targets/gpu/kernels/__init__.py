"""The kernels, a family to a file. Importing a file registers its writers."""

from fusile.targets.gpu.kernels import attention, chains, indexing, products, windows

__all__ = ["attention", "chains", "indexing", "products", "windows"]
