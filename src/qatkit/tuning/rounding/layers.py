"""TEMPORARY: the old names, until their users have switched."""

from qatkit.tuning.layers import InputSample as Sample  # noqa: F401
from qatkit.tuning.layers import Layer  # noqa: F401
