"""A file for each runtime. It takes a file and inputs, and gives outputs."""
