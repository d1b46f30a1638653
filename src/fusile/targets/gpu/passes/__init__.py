"""The passes that only this target has."""
