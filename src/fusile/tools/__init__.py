"""Measuring, checking and explaining compiled models."""
