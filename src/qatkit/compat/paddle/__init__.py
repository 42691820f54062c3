"""Paddle's quantization ops, layers and graph passes."""
