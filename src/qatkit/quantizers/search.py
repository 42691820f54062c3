"""Choosing a range from a histogram."""

from collections.abc import Callable

import torch
from torch import Tensor

from qatkit import kernels
from qatkit.kernels import Grid
from qatkit.quantizers.histogram import Histogram
from qatkit.quantizers.ranges import with_zero

Fit = Callable[[Tensor, Tensor], tuple[Tensor, Tensor | None]]
Search = Callable[[Histogram, Fit, float, float], tuple[Tensor, Tensor]]


def _least_error(histogram: Histogram, low: Tensor, high: Tensor, fit: Fit, qmin: float, qmax: float) -> int:
    """Return the index of the candidate range whose grid has the least squared error."""
    filled = histogram.counts > 0
    values = histogram.centers()[filled].expand(len(low), -1)
    quantized = kernels.fake_quantize(values, Grid(*fit(low[:, None], high[:, None]), qmin, qmax))
    return int(((quantized - values).double().square() @ histogram.counts[filled]).argmin())


def _ifmr(histogram: Histogram, fit: Fit, qmin: float, qmax: float) -> tuple[Tensor, Tensor]:
    """Drop one value in a million at each end, then try 0.7 to 1.3 times the upper end."""
    ends = torch.tensor([histogram.quantile(1e-6), histogram.quantile(1 - 1e-6)], dtype=torch.float32, device="cpu")
    bottom, top = with_zero(ends[0], ends[1])
    factors = torch.linspace(0.7, 1.3, 61, dtype=torch.float32, device="cpu")
    low, high = bottom * factors if qmin < 0 else bottom.expand(len(factors)), top * factors
    best = _least_error(histogram, low, high, fit, qmin, qmax)
    return low[best], high[best]


SEARCHES: dict[str, Search] = {"ifmr": _ifmr}
