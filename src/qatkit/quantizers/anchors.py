"""Keeping a calibrated range during training, for as long as the data stays as it was in calibration.

A moving range rule follows each step's extremes, which would undo the clipping that ``calibrate`` or ``refine`` chose.
An anchor stores the chosen range with the extremes of the data that it was chosen for. While a step's extremes resemble
those, the rule is given the chosen range in their place. Once they don't, it is given a range that has grown or shrunk
as the data has.

An anchor has seven columns. All are magnitudes, and in each pair the side below zero comes first:

- two for the chosen range, which are zero if there is none;
- two for the greatest extremes of the data;
- two for the extremes that the rule would have settled on by itself;
- one for a peak below which the data counts as having shrunk.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qatkit import kernels
from qatkit.formats.types import with_zero
from qatkit.kernels.rows import ANCHOR_MARGIN
from qatkit.support.collectives import max_over_ranks

_STEP_SAMPLES = 128  # A larger batch has greater extremes than a training step is likely to have.
_FIRST_SAMPLES = 16
_SHRUNK = 0.75
_UNKNOWN_SPREAD = 1.5  # How far a step's extremes may be from their average, where only that is known.


class Survey:
    """Collects, during calibration, the extremes that training steps on the same batches would see.

    For each batch and activation it keeps the two extremes and the first samples' peaks, or -1 where there are none.
    """

    def __init__(self, names: list[str], device: torch.device) -> None:
        self.rows = {name: row for row, name in enumerate(names)}
        self.nothing = torch.full((len(names), 2 + _FIRST_SAMPLES), -1.0, dtype=torch.float32, device=device)
        self.batches: list[Tensor] = []

    def over(self, batches: Iterable[Any]) -> Iterator[Any]:
        for batch in batches:
            self.batches.append(self.nothing.clone())
            yield batch

    def add(self, name: str, x: Tensor) -> None:
        if name in self.rows and x.numel():
            x, row = torch.atleast_2d(x), self.batches[-1][self.rows[name]]
            extremes = with_zero(*kernels.min_max(x, (len(x), *[1] * (x.dim() - 1))))
            samples = torch.stack(extremes).abs().view(2, -1).to(row)
            step = F.max_pool1d(samples, min(len(x), _STEP_SAMPLES)).mean(1)
            found = torch.cat([step, samples[:, :_FIRST_SAMPLES].amax(0)])
            row[: len(found)].clamp_(min=found)

    def over_ranks(self) -> dict[str, Tensor]:
        """Return each activation's rows, on the CPU. Like a step, a row has the greatest of all ranks."""
        if not self.rows:
            return {}
        count = int(max_over_ranks(self.nothing.new_full((), len(self.batches))))
        steps = max_over_ranks(torch.stack(self.batches + [self.nothing] * (count - len(self.batches)), dim=1))
        return dict(zip(self.rows, steps.cpu(), strict=True))


def anchor_for(ends: Tensor, extremes: Tensor, steps: Tensor, averages: bool) -> Tensor:
    """Return the anchor of a range, given the data's least and greatest value and a survey's rows."""
    greatest = torch.stack(with_zero(*extremes)).abs().cpu()
    found, peaks = steps[steps[:, 0] >= 0].split([2, _FIRST_SAMPLES], dim=1)
    usual = torch.minimum(found.mean(0), greatest) if averages else greatest
    # One sample's peak, so that no batch is too small to reach it.
    least = torch.minimum(peaks[peaks >= 0].median(), found.amax(1).amin())
    return _anchor(ends.abs().cpu(), greatest, usual, _SHRUNK * least)


def replaced_anchor(anchor: Tensor, before: Tensor, ends: Tensor) -> Tensor:
    """Return the anchor for the range ``ends``, which replaces the range ``before`` while the data stays the same."""
    before = torch.where(before.any(), before, ends).abs()
    peak, chosen_peak = before.amax(0, keepdim=True), anchor[:2].amax()
    guessed = torch.cat([before * _UNKNOWN_SPREAD, before, _SHRUNK * peak / _UNKNOWN_SPREAD])
    return _anchor(ends.abs(), *torch.where(chosen_peak > 0, anchor[2:] * (peak / chosen_peak), guessed).split(2))


def _anchor(chosen: Tensor, greatest: Tensor, usual: Tensor, least: Tensor) -> Tensor:
    # Clipping in an earlier layer lowers the extremes here. They have not shrunk while they fill the range.
    least = torch.minimum(least.reshape(1), _SHRUNK * chosen.amax())
    return torch.cat([chosen, torch.maximum(greatest, chosen), usual, least])


def range_for_rule(anchors: Tensor, batch: Tensor) -> Tensor:
    """Return the ranges ``[N, 2]`` that the rule gets in place of a step's extremes. The fused kernels do the same."""
    chosen, greatest, usual, least = anchors.split(2, dim=1)
    found, margin = batch.abs(), chosen.sum(1, keepdim=True) * ANCHOR_MARGIN
    reach = found / (greatest + margin)
    # The square leads without a jump from no growth to the true one.
    grown = (chosen + margin) * torch.minimum(found / (usual + margin), reach * reach)
    has_changed = (reach.amax(1, keepdim=True) > 1) | (found.amax(1, keepdim=True) < least)
    below, above = torch.where(has_changed, torch.minimum(found, torch.maximum(chosen, grown)), chosen).unbind(1)
    return torch.where(margin > 0, torch.stack([-below, above], dim=1), batch)
