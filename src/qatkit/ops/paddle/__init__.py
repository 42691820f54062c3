"""Paddle's quantization ops, as functions."""

from qatkit.compat.paddle.ops import *  # noqa: F403
from qatkit.compat.paddle.ops import __all__ as __all__
