"""Tensors in, tensors out. Kernels trust their callers with the meaning of arguments, and check only their sizes."""

from qatkit.kernels.dispatch import fused_kernels
from qatkit.kernels.functional import checksum, divide, fake_quantize, gradients, min_max, observe
from qatkit.kernels.grid import Codes, Gradients, Grid
from qatkit.kernels.reference import arithmetic_dtype, narrow, round_by, widen

__all__ = [
    "Codes",
    "Gradients",
    "Grid",
    "arithmetic_dtype",
    "checksum",
    "divide",
    "fake_quantize",
    "fused_kernels",
    "gradients",
    "min_max",
    "narrow",
    "observe",
    "round_by",
    "widen",
]
