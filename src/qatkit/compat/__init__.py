"""MindSpore's and Paddle's fronts, on qatkit's kernels. ``qatkit.ops``, ``.nn`` and ``.passes`` export them."""
