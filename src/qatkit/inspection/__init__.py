"""Reading an ONNX file: its formats, what ONNX Runtime makes of them, and what can go wrong."""
