"""Reading an ONNX file, and asking ONNX Runtime for its kernels."""
