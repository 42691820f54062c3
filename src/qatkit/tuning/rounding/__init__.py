"""Choosing how each weight rounds."""
