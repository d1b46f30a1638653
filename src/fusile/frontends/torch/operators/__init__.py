"""The importers of ATen's operators, a family to a file."""
