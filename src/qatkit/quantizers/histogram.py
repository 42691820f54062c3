"""A histogram of a stream of tensors, in fixed memory."""

import math
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from qatkit import kernels
from qatkit.support.collectives import is_distributed

BINS = 8192
_LEAST_EXPONENT, _GREATEST_EXPONENT = -60, 120


def _count(x: Tensor, span: float) -> Tensor:
    if not torch.are_deterministic_algorithms_enabled():  # CUDA's histc raises then.
        return torch.histc(x, BINS, -span, span)
    places = (x[x.abs() <= span] + span) * (BINS / 2 / span)
    return places.int().clamp_(max=BINS - 1).bincount(minlength=BINS)


class Histogram:
    """Counts of the finite values in equal bins over ``[-2**exponent, 2**exponent]``.

    The span grows by doubling, which merges whole bins. So the counts do not depend on the order of the tensors, or on
    how ranks share them.
    """

    def __init__(self) -> None:
        self.counts = torch.zeros(BINS, dtype=torch.float64, device="cpu")
        self.zeros = torch.zeros((), dtype=torch.float64, device="cpu")
        self.exponent, self.low, self.high = _LEAST_EXPONENT, math.inf, -math.inf

    def add(self, x: Tensor) -> Self:
        low, high = kernels.min_max(x)
        self._cover(low.item(), high.item())
        span = 2.0**self.exponent
        for part in x.detach().flatten().split(1 << 24):  # histc counts in float32.
            self.counts += _count(part.float(), span).cpu()
        self.zeros += x.numel() - x.count_nonzero().cpu()
        return self

    def over_ranks(self, extremes: Tensor) -> Self:
        """Add the other ranks' counts, given the least and greatest value of them all."""
        if is_distributed():
            self._cover(extremes[0].item(), extremes[1].item())
            counts = torch.cat([self.counts, self.zeros[None]]).to(extremes.device)
            dist.all_reduce(counts)
            self.counts, self.zeros = counts[:-1].cpu(), counts[-1].cpu()
        return self

    def _cover(self, low: float, high: float) -> None:
        self.low, self.high = min(self.low, low), max(self.high, high)
        peak = max(-self.low, self.high)
        exponent = min(math.frexp(peak)[1], _GREATEST_EXPONENT) if peak > 0 else _LEAST_EXPONENT
        if exponent > self.exponent:
            merged = min(2 ** (exponent - self.exponent), BINS // 2)
            margin = (BINS - BINS // merged) // 2
            self.counts = torch.nn.functional.pad(self.counts.view(-1, merged).sum(1), (margin, margin))
            self.exponent = exponent

    def centers(self) -> Tensor:
        width = 2.0 ** (self.exponent + 1) / BINS
        return ((torch.arange(BINS, device="cpu") + (0.5 - BINS / 2)) * width).float()

    def points(self) -> tuple[Tensor, Tensor]:
        """Return the centers of the filled bins and their counts, less the zeros, which every grid holds exactly."""
        counts = self.counts.clone()
        counts[BINS // 2] -= self.zeros
        filled = counts > 0
        return self.centers()[filled].clamp(self.low, self.high), counts[filled]

    def quantile(self, share: float) -> float:
        """Return the value under which ``share`` of the data lies, to the nearest bin."""
        total = self.counts.cumsum(0)
        index = min(int((total < share * total[-1]).sum()), BINS - 1)
        return min(max(self.centers()[index].item(), self.low), self.high)
