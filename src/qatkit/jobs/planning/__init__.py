"""What is decided before tuning: a language model's effort and steps, and the widths for a size or a loss."""
