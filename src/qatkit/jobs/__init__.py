"""The work behind the commands: loading a model, reading data, and the run from model to file."""
