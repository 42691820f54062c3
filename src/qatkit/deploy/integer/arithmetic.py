"""Exact sums of codes, and their requantization in the float32 steps that ONNX Runtime takes on x86-64.

Codes have their zero point taken off. They and their sums are held in float64, which is exact below 2^53 and, unlike
the integer types, has every convolution. A ``Requantize`` maps an output grid to unclamped codes.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from qatkit.kernels import Grid, reference
from qatkit.kernels.grid import fits_a_byte

Requantize = Callable[[Grid], Tensor]


def codes_of(values: Tensor, grid: Grid) -> Tensor:
    """Return the codes of values that lie on ``grid``."""
    return reference.round_to(values.double() / grid.scale.double(), grid)


def values_of(codes: Tensor, grid: Grid, clip: tuple[float, float] | None) -> Tensor:
    """Saturate codes to ``grid`` and to the ReLU that it absorbed, and dequantize them."""
    if clip is not None:
        codes = codes.clamp(*torch.round(torch.tensor(clip) / grid.scale).tolist())
    zero = _zero(grid)
    return codes.clamp(float(grid.qmin) - zero, float(grid.qmax) - zero) * grid.scale


def as_int32(sums: Tensor) -> Tensor:
    """Wrap around as a 32-bit accumulator does."""
    return torch.remainder(sums + 2.0**31, 2.0**32) - 2.0**31


def of_products(sums: Tensor, step: Tensor) -> Requantize:
    """QLinearConv and QGemm. ``step`` is input scale × weight scale."""
    return lambda out: torch.round(sums.float() * (step / out.scale))


def of_sum(a: Tensor, a_grid: Grid, b: Tensor, b_grid: Grid) -> Requantize:
    """QLinearAdd: two fused multiply-adds on the stored bytes, onto a constant that holds all three zero points."""

    def requantize(out: Grid) -> Tensor:
        a_ratio, b_ratio = a_grid.scale / out.scale, b_grid.scale / out.scale
        a_zero, b_zero, out_zero = (_stored_zero(grid) for grid in (a_grid, b_grid, out))
        constant = out_zero - _multiply_add(a_ratio, a_zero, b_ratio * b_zero)
        total = _multiply_add(a_ratio, a + a_zero, _multiply_add(b_ratio, b + b_zero, constant))
        return torch.round(total) - out_zero

    return requantize


def of_global_average(sums: Tensor, count: int, grid: Grid) -> Requantize:
    """QLinearGlobalAveragePool."""
    return lambda out: torch.round(sums.float() * (grid.scale / (out.scale * count)))


def of_window_average(means: Tensor) -> Requantize:
    """QLinearAveragePool, which averages dequantized values and adds the zero point before it rounds."""
    return lambda out: torch.round(means / out.scale + _stored_zero(out)) - _stored_zero(out)


def _multiply_add(factor: Tensor, codes: Tensor | int, addend: Tensor) -> Tensor:
    return (factor.double() * codes + addend.double()).float()


def _zero(grid: Grid) -> int:
    return 0 if grid.zero_point is None else int(grid.zero_point)


def _stored_zero(grid: Grid) -> int:
    """Return the code of zero in the exported file, whose activations are unsigned."""
    return _zero(grid) + (0 if grid.qmin >= 0 else 128 if fits_a_byte(grid) else 32768)
