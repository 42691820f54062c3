"""The folder that ``mlx_lm`` loads: its writer, and the runtime that verifies it."""
