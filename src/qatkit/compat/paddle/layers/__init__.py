"""The layers of ``qatkit.nn``, which users place by hand: Paddle's, and MindSpore's folded convolution."""
