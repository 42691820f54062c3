"""From the MODEL argument to a float model with its preprocessing."""
