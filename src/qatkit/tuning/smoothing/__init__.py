"""Rescaling channels between layers, which leaves the float model as it is and eases quantization."""
