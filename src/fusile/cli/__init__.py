"""The `fusile` command."""
