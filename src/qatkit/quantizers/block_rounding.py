"""TEMPORARY: the old names, until their users have switched."""

from qatkit.quantizers.gptq import FIXED_BLOCK as RUN  # noqa: F401
from qatkit.quantizers.scale_search import Rounded, round_blocks  # noqa: F401
