"""Choosing how each kernel divides its work."""
