"""Reading any quantized file: its formats, how its runtime will run it, and what can go wrong."""
