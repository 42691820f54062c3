"""TEMPORARY: the old names, until their users have switched."""

from qatkit.tuning.layers import InputRows as Rows  # noqa: F401
