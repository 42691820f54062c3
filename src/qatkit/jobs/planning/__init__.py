"""What is decided for a language model before it is tuned: its effort, its steps and, for a size, its types."""
