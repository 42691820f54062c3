"""Comparing what a runtime makes of a file with what the frozen model computes."""
