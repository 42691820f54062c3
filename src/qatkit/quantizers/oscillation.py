"""Dampening of weights that oscillate between two codes, after Nagel et al., 2022.

A weight whose best value lies between two levels gets pushed back whichever one it takes. It ends on the threshold and
flips from step to step, which makes the trained codes a matter of chance and spoils batch-norm statistics.
"""

from typing import Any

import torch
from torch import Tensor

from qatkit.kernels import Grid, reference
from qatkit.quantizers.quantizer import Quantizer
from qatkit.support.errors import QuantizationError
from qatkit.support.sharding import is_dtensor

_WIDEST = 4


class _Pull(torch.autograd.Function):
    """The identity, whose backward adds a pull to the nearest level.

    The pull is in units of each channel's gradient, so it needs no tuning to the loss and scales with a GradScaler.
    """

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, scale: Tensor, lowest: Tensor, highest: Tensor, axis: int, strength: float
    ) -> Tensor:
        ctx.save_for_backward(weight, scale, lowest, highest)
        ctx.axis, ctx.strength = axis, strength
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        weight, scale, lowest, highest = ctx.saved_tensors
        position = weight / scale
        offset = torch.where((position >= lowest) & (position <= highest), position - position.round(), 0)
        size = g.float().square().mean([axis for axis in range(g.dim()) if axis != ctx.axis], keepdim=True).sqrt()
        return g + (ctx.strength * size * offset).to(g.dtype), None, None, None, None, None


def dampened(weight: Tensor, quantizer: Quantizer, grid: Grid, axis: int, strength: float) -> Tensor:
    """Return ``weight``, whose output channels lie along ``axis``, with the pull on its gradient."""
    if not strength or quantizer.format.bits > _WIDEST or not (weight.requires_grad and torch.is_grad_enabled()):
        return weight
    if is_dtensor(weight):
        raise QuantizationError(f"{quantizer.name} is tensor-parallel, which dampening does not support; set it to 0")
    grid = grid.map(lambda scales: quantizer.groups.expand(scales.detach(), weight.shape))
    limits = (torch.as_tensor(limit, device=weight.device) for limit in reference.code_limits(grid))
    return _Pull.apply(weight, grid.scale, *limits, axis, strength)
