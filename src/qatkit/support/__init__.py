"""Plumbing that knows nothing of quantization: errors, files, progress, ranks and PyTorch's internals."""
