"""What all targets share at run time."""
