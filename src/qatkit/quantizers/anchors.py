"""Keeping a range that was chosen from data for as long as training sees such data.

A range rule follows each step's extremes, and would so undo the clipping that ``calibrate`` or ``refine`` chose. An
anchor holds the chosen range together with the extremes that it was chosen for. A step whose extremes are like those
shows the rule the chosen range in their place. Any other step shows it a range that has changed as the data has.

All are magnitudes, with the side below zero first. The seven columns of an anchor are:

- the chosen range, which is zero if there is none;
- the greatest extremes of the data;
- those that the rule would have come to;
- a peak below which the data has shrunk.
"""

import torch
from torch import Tensor

from qatkit.kernels.rows import ANCHOR_MARGIN

_SHRUNK = 0.75
_UNKNOWN_SPREAD = 1.5  # How far a step's extremes may be from their average, where only that is known.


def anchor_for(ends: Tensor, greatest: Tensor, usual: Tensor, sample_peak: Tensor) -> Tensor:
    """Return the anchor of a range. ``sample_peak`` is one sample's, so that no batch is too small to reach it."""
    return _anchor(ends.abs(), greatest, usual, _SHRUNK * sample_peak)


def chosen_again(anchor: Tensor, before: Tensor, ends: Tensor) -> Tensor:
    """Return the anchor of a range that replaces the one ``before``, for the data that that one has followed."""
    before = torch.where(before.any(), before, ends).abs()
    peak, chosen_peak = before.amax(0, keepdim=True), anchor[:2].amax()
    guessed = torch.cat([before * _UNKNOWN_SPREAD, before, _SHRUNK * peak / _UNKNOWN_SPREAD])
    return _anchor(ends.abs(), *torch.where(chosen_peak > 0, anchor[2:] * (peak / chosen_peak), guessed).split(2))


def _anchor(chosen: Tensor, greatest: Tensor, usual: Tensor, least: Tensor) -> Tensor:
    # Clipping in an earlier layer lowers the extremes here. They have not shrunk while they fill the range.
    least = torch.minimum(least.reshape(1), _SHRUNK * chosen.amax())
    return torch.cat([chosen, torch.maximum(greatest, chosen), usual, least])


def shown(anchors: Tensor, batch: Tensor) -> Tensor:
    """Return the ranges ``[N, 2]`` that the rule gets for a step's extremes. The fused kernels do the same."""
    chosen, greatest, usual, least = anchors.split(2, dim=1)
    found, margin = batch.abs(), chosen.sum(1, keepdim=True) * ANCHOR_MARGIN
    reach = found / (greatest + margin)
    # The square leads without a jump from no growth to the true one.
    grown = (chosen + margin) * torch.minimum(found / (usual + margin), reach * reach)
    has_changed = (reach.amax(1, keepdim=True) > 1) | (found.amax(1, keepdim=True) < least)
    below, above = torch.where(has_changed, torch.minimum(found, torch.maximum(chosen, grown)), chosen).unbind(1)
    return torch.where(margin > 0, torch.stack([-below, above], dim=1), batch)
