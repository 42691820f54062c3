"""The fast path of a training step, which computes for many sites at once what the plain path computes at each.

Both give the same results. A site takes the plain path, in ``run/simulation.py``, whenever its call is not the one that
the last step saw. So does every site inside a checkpoint, whose rerun has to save the same tensors one at a time.
"""
