"""Passes that make buffers explicit, and then reuse them."""
