"""Tuning a language model in ggml's types, block by block, with its own float weights as the teacher."""
