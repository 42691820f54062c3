"""Formats, the table of number types, and tensors as codes."""
