"""Paddle's arithmetic as a grid. Its "scale" is the clipping threshold; the step is that over the greatest code."""

from typing import Any

import torch
from torch import Tensor

from qatkit import kernels
from qatkit.formats.groups import Groups
from qatkit.kernels import Grid

_VANISHING = 1e-30
_NUDGE = 1e-6


def top_code(bits: int) -> int:
    return 2 ** (bits - 1) - 1


def broadcast_threshold(threshold: Tensor, x: Tensor, axis: int | None) -> Tensor:
    """Return one threshold, or one per slice along ``axis``, as a constant that broadcasts to ``x``."""
    threshold = threshold.detach().to(x.device, kernels.arithmetic_dtype(x))
    return threshold.reshape(()) if axis is None else Groups(axis % x.dim()).expand(threshold, x.shape)


def threshold_grid(threshold: Tensor, top: int, round_type: int, *, codes: bool = False) -> Grid:
    """Return the grid on which ``threshold`` has the code ``top``. Every element passes its gradient.

    Args:
        round_type: 1 for ties away from zero and codes from ``-top``; 0 for ties to even and one more negative code.
        codes: make the grid yield the codes in place of the values they stand for.
    """
    ones, vanishes = torch.ones_like(threshold), threshold <= _VANISHING
    gain = top * torch.where(vanishes, threshold + _NUDGE, threshold).reciprocal()
    step = ones if codes else kernels.divide(threshold, top)
    if round_type == 0:
        return Grid(ones, None, -top - 1, top, "even", "all", gain=gain, step=step)
    # Clamping the code equals clipping x to the threshold, except that a vanishing threshold leaves only the code 0.
    # That shows in the codes alone: the values are then zero through the step.
    limit = top * (ones - vanishes.to(ones.dtype)) if codes else top
    return Grid(ones, None, -limit, limit, "away", "all", gain=gain, step=step)


def quantize_by_threshold(
    x: Tensor, threshold: Tensor, top: int, round_type: int, axis: int | None = None, *, codes: bool = False
) -> Tensor:
    return kernels.fake_quantize(
        x, threshold_grid(broadcast_threshold(threshold, x, axis), top, round_type, codes=codes)
    )


def dequantize_by_threshold(codes: Tensor, threshold: Tensor, top: float, axis: int | None = None) -> Tensor:
    """Return ``codes * threshold / top``. The gradient passes unchanged, as it does when the codes are made."""
    return _Rescale.apply(
        codes if codes.is_floating_point() else codes.float(), broadcast_threshold(threshold, codes, axis), top
    )


class _Rescale(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, codes: Tensor, threshold: Tensor, top: float) -> Tensor:
        return kernels.narrow(kernels.divide(kernels.widen(codes) * threshold, top), codes.dtype)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return g, None, None
