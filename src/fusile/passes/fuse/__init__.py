"""Passes that decide which operators share a kernel."""

from fusile.passes.fuse.grouping import fuse

__all__ = ["fuse"]
