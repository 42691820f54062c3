"""What a GGUF file holds for a model: its keys, where each of its tensors comes from, and which type each one gets."""
