"""A small typed language that emits Triton source."""
