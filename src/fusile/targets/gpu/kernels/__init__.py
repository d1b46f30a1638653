"""The kernels, a family to a file. Importing a file registers its writers."""

from fusile.targets.gpu.kernels import attention, chains, cumulative, indexing, products, windows

__all__ = ["attention", "chains", "cumulative", "indexing", "products", "windows"]
