"""ONNX files with Q/DQ nodes."""
