"""Rescaling, reordering and rotating channels, which leaves the float model as it is and eases quantization."""
