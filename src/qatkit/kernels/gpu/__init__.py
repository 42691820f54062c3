"""Fused CUDA kernels, compiled by Triton on first use. Importing ``backend`` imports Triton."""
