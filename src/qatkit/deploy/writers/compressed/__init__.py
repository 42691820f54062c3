"""The folder of compressed-tensors that vLLM and transformers load."""
