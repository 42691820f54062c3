"""What training by distillation needs: batches, losses, an optimizer and batch-norm statistics."""
