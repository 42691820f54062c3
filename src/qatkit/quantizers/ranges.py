"""Range rules: how a range follows from the data, and a grid from a range.

An update works on a stack of quantizers at once, so that a step costs a few operators however many there are.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from qatkit.quantizers.format import Format

SMALLEST_SCALE = 2.0**-60
"""The scale of a tensor of zeros. The product of two such scales, which a bias uses, is still a normal float32."""

_LARGEST_BOUND = 2.0**126  # Leaves room for the half step by which a grid can overhang its range.

Update = Callable[["Format", Tensor, Tensor], Tensor]


class RangeRule(NamedTuple):
    """One choice of ``Format.range``.

    Attributes:
        update: maps the ranges so far and those of the last step, both ``[N, 2]``, to the new ones. None holds them.
        learns: what the optimizer moves, starting from the calibrated range.
        symmetric: the symmetry that the rule needs, if any.
    """

    update: Update | None = None
    learns: Literal["step", "step and offset"] | None = None
    symmetric: bool | None = None


def _union(format: "Format", old: Tensor, new: Tensor) -> Tensor:
    return torch.stack([torch.minimum(old[:, 0], new[:, 0]), torch.maximum(old[:, 1], new[:, 1])], dim=1)


def _moving(format: "Format", old: Tensor, new: Tensor) -> Tensor:
    return format.decay * old + (1 - format.decay) * new


RANGE_RULES = {
    "minmax": RangeRule(_union),
    "moving_minmax": RangeRule(_moving),
    "learned": RangeRule(learns="step"),
}


def with_zero(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Stretch a range to hold zero, which padding needs exactly. The empty range (inf, -inf) becomes (0, 0)."""
    return low.clamp(-_LARGEST_BOUND, 0), high.clamp(0, _LARGEST_BOUND)


def fit_grid(low: Tensor, high: Tensor, qmin: float, qmax: float, symmetric: bool) -> tuple[Tensor, Tensor | None]:
    """Return the scale and the zero point (None if symmetric) of the grid that covers a range and zero."""
    if symmetric:
        return (torch.maximum(-low, high) / qmax).clamp(SMALLEST_SCALE, _LARGEST_BOUND / qmax), None
    low, high = with_zero(low, high)
    scale = ((high - low) / (qmax - qmin)).clamp_min(SMALLEST_SCALE)
    return scale, (qmin - torch.round(low / scale)).clamp(qmin, qmax)
