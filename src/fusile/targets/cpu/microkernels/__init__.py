"""The innermost routines of products, which keep their sums in registers."""
