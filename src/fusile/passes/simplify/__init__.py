"""Passes that bring a program into its canonical form."""
