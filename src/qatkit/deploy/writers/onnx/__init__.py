"""The ONNX writer, and the runtimes that judge its files."""
