"""Passes that bring a program into its canonical form."""

from fusile.passes.simplify.canonicalize import simplify

__all__ = ["simplify"]
