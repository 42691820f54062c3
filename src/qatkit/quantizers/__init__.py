"""Formats, range rules, weight rounding and the Quantizer module."""
