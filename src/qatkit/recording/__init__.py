"""Following a model's forward, and turning one eager run into a dataflow graph."""
