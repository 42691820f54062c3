"""Range tracking: the moving minimum and maximum of a tensor."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qatkit import kernels
from qatkit.compat.checks import check_ordered
from qatkit.compat.mindspore.arithmetic import like, shaped
from qatkit.compat.mindspore.operator import Operator


def updated_range(x: Tensor, groups: Sequence[int], low: Tensor, high: Tensor, decay: float) -> tuple[Tensor, Tensor]:
    """Return ``decay·old + (1 − decay)·new`` for both ends, stretched to hold zero and outside autograd."""
    old_low, old_high = shaped(x, groups, low.detach(), high.detach())
    least, greatest = kernels.min_max(x, groups)
    found = least <= greatest  # A group without a finite value says nothing about its range.
    least, greatest = torch.where(found, least, old_low), torch.where(found, greatest, old_high)
    if decay:
        least, greatest = decay * old_low + (1 - decay) * least, decay * old_high + (1 - decay) * greatest
    return like(least.clamp_max(0), low), like(greatest.clamp_min(0), high)


@dataclass(eq=False)
class MinMaxUpdatePerLayer(Operator):
    """``(x, min, max) → (min_up, max_up)``: the range of x, averaged with the old one if ``ema``."""

    ema: bool = False
    ema_decay: float = 0.999

    def __call__(self, x: Tensor, min: Tensor, max: Tensor) -> tuple[Tensor, Tensor]:
        groups = self._groups(x, min=min, max=max)
        check_ordered(self.name, "min", min, "max", max)
        return updated_range(x, groups, min, max, self.ema_decay if self.ema else 0.0)


@dataclass(eq=False)
class MinMaxUpdatePerChannel(MinMaxUpdatePerLayer):
    """``MinMaxUpdatePerLayer`` with a range for each slice along ``channel_axis``."""

    channel_axis: int = 1
