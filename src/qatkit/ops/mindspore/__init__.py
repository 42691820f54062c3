"""MindSpore's quantization operators."""

from qatkit.compat.mindspore import *  # noqa: F403
from qatkit.compat.mindspore import __all__ as __all__
