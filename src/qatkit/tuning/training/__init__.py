"""The trainer, and what it needs: the weights under tuning, batches, optimizers and batch-norm statistics."""
