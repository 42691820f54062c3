"""The folder that onnxruntime-genai and optimum load: a decoder with its key/value cache, on fused ops."""
