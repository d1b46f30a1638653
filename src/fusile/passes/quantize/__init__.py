"""Passes about narrow types."""
