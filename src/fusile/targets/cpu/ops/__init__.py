"""The operators that only this target has."""
