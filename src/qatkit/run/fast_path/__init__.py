"""The fast path of a training step: grids and rounded weights for many sites at once, which ``run/simulation.py`` uses.

A site computes its own, with the same results, whenever its call is not the one that the last step saw. So does every
site inside a checkpoint, whose rerun has to save the same tensors one at a time.
"""
