"""``qatkit inspect``: the formats in an ONNX file, what ONNX Runtime makes of them, and what can go wrong."""

from qatkit.cli.inspection.command import inspect

__all__ = ["inspect"]
