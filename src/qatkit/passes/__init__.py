"""Passes over a captured graph, and the recipes and targets that select them."""
