"""Choosing a range that is better than the extremes: from an activation's histogram, or from a weight itself."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from qatkit import kernels
from qatkit.formats.groups import Groups
from qatkit.formats.types import with_zero
from qatkit.kernels import Grid
from qatkit.quantizers.histogram import Histogram

Covering = Callable[[Tensor, Tensor], Grid]
Search = Callable[[Histogram, Covering], tuple[Tensor, Tensor]]

_PERCENTILE = 0.9999
_KL_BINS = 2048


def _ends(low: float, high: float) -> tuple[Tensor, Tensor]:
    ends = torch.tensor([low, high], dtype=torch.float32, device="cpu")
    return with_zero(ends[0], ends[1])


def _least_error(histogram: Histogram, low: Tensor, high: Tensor, covering: Covering) -> tuple[Tensor, Tensor]:
    """Return the candidate range whose grid has the least squared error."""
    low, high = torch.broadcast_tensors(low, high)
    values, counts = histogram.points()
    values = values.expand(len(low), -1)
    quantized = kernels.fake_quantize(values, covering(low[:, None], high[:, None]))
    best = int(((quantized - values).double().square() @ counts).argmin())
    return low[best], high[best]


def _percentile(histogram: Histogram, covering: Covering) -> tuple[Tensor, Tensor]:
    """Drop one value in ten thousand at each end."""
    return _ends(histogram.quantile(1 - _PERCENTILE), histogram.quantile(_PERCENTILE))


def _mse(histogram: Histogram, covering: Covering) -> tuple[Tensor, Tensor]:
    """Shrink both ends together, then each by itself, to the least squared error."""
    bottom, top = _ends(histogram.low, histogram.high)
    factors = torch.logspace(0, -7, 169, base=2, dtype=torch.float32, device="cpu")
    low, high = _least_error(histogram, bottom * factors, top * factors, covering)
    high = _least_error(histogram, low, top * factors, covering)[1]
    return _least_error(histogram, bottom * factors, high, covering)


def _ifmr(histogram: Histogram, covering: Covering) -> tuple[Tensor, Tensor]:
    """MindSpore's IFMR: drop one value in a million at each end, then try 0.7 to 1.3 times the upper end."""
    bottom, top = _ends(histogram.quantile(1e-6), histogram.quantile(1 - 1e-6))
    factors = torch.linspace(0.7, 1.3, 61, dtype=torch.float32, device="cpu")
    symmetric = covering(bottom, top).zero_point is None
    return _least_error(histogram, bottom * factors if symmetric else bottom, top * factors, covering)


def _kl(histogram: Histogram, covering: Covering) -> tuple[Tensor, Tensor]:
    """Entropy calibration (Migacz, 2017): clip where the quantized histogram diverges least from the real one."""
    low, high = _ends(histogram.low, histogram.high)
    grid, peak = covering(low, high), max(-float(low), float(high))
    if not peak:
        return low, high
    values, counts = histogram.points()
    magnitudes = np.histogram(values.abs().double().numpy(), _KL_BINS, (0, peak), weights=counts.numpy())[0]
    levels = min(round(peak / float(grid.scale)), _KL_BINS // 2 - 1)
    threshold = kl_threshold(magnitudes, peak / _KL_BINS, max(levels, 1))
    return low.clamp(min=-threshold), high.clamp(max=threshold)


def kl_threshold(counts: np.ndarray, bin_width: float, levels: int) -> float:
    """Return the cut, in the upper half of a histogram of magnitudes, with the least KL divergence on ``levels``."""
    start, filled = (len(counts) - 1) // 2, counts != 0
    divergences = {}
    for cut in range(start, len(counts)):
        if cut and filled[cut - 1]:
            kept = filled[:cut]
            group = np.minimum(np.arange(cut) // max(cut // levels, 1), levels - 1)[kept]
            real = counts[:cut][kept].astype(np.float64)
            merged = np.bincount(group, real)[group] / np.bincount(group)[group]
            real[-1] += counts[cut:].sum()
            real, merged = real / real.sum(), merged / merged.sum()
            divergences[cut] = float(real @ np.log(real / merged))
    if divergences:
        return (min(divergences, key=divergences.__getitem__) + 0.5) * bin_width
    return (max(np.flatnonzero(filled[: start + 1]), default=0) + 0.5) * bin_width


SEARCHES: dict[str, Search] = {"percentile": _percentile, "mse": _mse, "kl": _kl, "ifmr": _ifmr}


@torch.no_grad()
def best_weight_range(
    weight: Tensor, groups: Groups, low: Tensor, high: Tensor, covering: Covering
) -> tuple[Tensor, Tensor]:
    """Return, for each group of ``weight``, the part of its range whose grid has the least squared error."""
    weight, (low, high) = kernels.widen(weight).nan_to_num(0, 0, 0), with_zero(low, high)
    best, least = torch.ones_like(low), torch.full_like(low, torch.inf)
    for factor in (2 ** (-step / 8) for step in range(28)):
        error = groups.sum((groups.fake_quantize(weight, covering(low * factor, high * factor)) - weight).square())
        best, least = torch.where(error < least, factor, best), torch.minimum(error, least)
    return low * best, high * best
