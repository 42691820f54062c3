"""Paddle's 14 passes."""
