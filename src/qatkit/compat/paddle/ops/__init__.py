"""Paddle's quantization ops, which ``qatkit.ops.paddle`` exports, and the arithmetic that its layers share."""
