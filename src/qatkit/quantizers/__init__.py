"""Formats, range rules and the Quantizer module."""
