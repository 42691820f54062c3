"""AdaRound (Nagel et al., 2020): learn whether each weight rounds up or down, so that the output changes least."""

import math

import torch
from torch import Tensor

from qatkit.quantizers.gptq import FixedGrid
from qatkit.tuning.layers import InputRows

ITERATIONS = 1000
_RATE = 1e-3
_ROWS = 128
_WARM_UP = 0.1


def soft_step(alpha: Tensor) -> Tensor:
    """Return h(α) = clip(1.2·sigmoid(α) − 0.1, 0, 1): how far a weight has been rounded up."""
    return (1.2 * alpha.sigmoid() - 0.1).clamp(0, 1)


def first_alpha(position: Tensor) -> Tensor:
    """Return the α at which a weight, given in steps, is not rounded at all."""
    return -torch.log(1.2 / (position - position.floor() + 0.1) - 1)


def sharpness(iteration: int, iterations: int) -> float:
    """Return β, which falls from 20 to 2 after the warm-up."""
    start = _WARM_UP * iterations
    return 2 + 9 * (1 + math.cos(math.pi * (iteration - start) / (iterations - start)))


def round_loss(h: Tensor, iteration: int, iterations: int) -> Tensor:
    """Return 0.01·Σ (1 − |2h − 1|^β), or 0 during the warm-up."""
    if iteration < _WARM_UP * iterations:
        return h.new_zeros(())
    return 0.01 * (1 - (2 * h - 1).abs().pow(sharpness(iteration, iterations))).sum()


def reconstruction_loss(difference: Tensor) -> Tensor:
    return difference.square().sum(-1).mean()


def learn_codes(rows: InputRows, weights: Tensor, grid: FixedGrid) -> Tensor:
    """Return the codes, each the one below its weight or the one above."""
    position = (weights / grid.step).clamp(grid.lowest, grid.highest)
    below, alpha = position.floor(), first_alpha(position).requires_grad_()
    optimizer, random = torch.optim.Adam([alpha], _RATE, fused=True), torch.Generator().manual_seed(0)
    with torch.enable_grad():
        for iteration in range(ITERATIONS):
            some = torch.randint(rows.exact.shape[1], (_ROWS,), generator=random, device="cpu").to(below.device)
            h = soft_step(alpha)
            difference = rows.errors((below + h) * grid.step, weights, some).transpose(0, 1).flatten(1)
            optimizer.zero_grad()
            (reconstruction_loss(difference) + round_loss(h, iteration, ITERATIONS)).backward()
            optimizer.step()
    return (below + (alpha >= 0)).clamp(grid.lowest, grid.highest)
