"""The writer of GGUF files, for llama.cpp."""
