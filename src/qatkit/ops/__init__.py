"""The named operators: thin, validated fronts of the kernels."""

from qatkit.ops import mindspore, paddle
from qatkit.ops.mindspore import *  # noqa: F403
from qatkit.ops.paddle import *  # noqa: F403

__all__ = [*mindspore.__all__, *paddle.__all__]
