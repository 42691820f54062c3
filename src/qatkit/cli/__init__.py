"""The ``qatkit`` command."""

from qatkit.cli.app import main

__all__ = ["main"]
