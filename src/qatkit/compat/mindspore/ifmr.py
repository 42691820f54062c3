"""IFMR: a search around a percentile for the 8-bit grid with the least squared error."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qatkit import kernels
from qatkit.compat.checks import check_ordered, check_tensor
from qatkit.compat.mindspore.arithmetic import EPSILON, shaped
from qatkit.compat.mindspore.arq import signed_grid, signed_offset
from qatkit.compat.mindspore.operator import Operator
from qatkit.kernels import divide
from qatkit.support.errors import QuantizationError


@dataclass(eq=False)
class IFMR(Operator):
    """``(data, data_min, data_max, cumsum) → (scale, offset)``, where a code is ``round(x/scale) + offset``.

    ``cumsum`` is the int32 running total of a histogram of the data between ``data_min`` and ``data_max``.
    """

    min_percentile: float = 0.999999
    max_percentile: float = 0.999999
    search_range: Sequence[float] = (0.7, 1.3)
    search_step: float = 0.01
    with_offset: bool = True

    def __call__(self, data: Tensor, data_min: Tensor, data_max: Tensor, cumsum: Tensor) -> tuple[Tensor, Tensor]:
        self._check(data, data_min, data_max, cumsum)
        data = kernels.widen(data.detach())
        low, high = shaped(data, (), data_min.detach(), data_max.detach())
        scales, offsets = self._candidates(data, low, high, cumsum)
        errors = [
            (kernels.fake_quantize(data, signed_grid(scale, offset)) - data).square_().sum()
            for scale, offset in zip(scales, offsets, strict=True)
        ]
        best = torch.stack(errors).argmin(0, keepdim=True)
        scale, offset = scales[best], offsets[best]
        flat = scale <= EPSILON
        return scale.masked_fill(flat, 1).float(), offset.masked_fill(flat, -128 if self.with_offset else 0).float()

    def _check(self, data: Tensor, data_min: Tensor, data_max: Tensor, cumsum: Tensor) -> None:
        check_tensor(self.name, "data", data)
        if data.numel() == 0:
            raise QuantizationError(f"{self.name}: data is empty")
        self._expect(data, (1,), data_min=data_min, data_max=data_max)
        check_ordered(self.name, "data_min", data_min, "data_max", data_max)
        check_tensor(self.name, "cumsum", cumsum, dtypes=(torch.int32,), device=data.device)
        if cumsum.dim() != 1 or cumsum.numel() == 0:
            raise QuantizationError(f"{self.name}: cumsum must be a vector of bins, not of shape {list(cumsum.shape)}")

    def _candidates(self, data: Tensor, low: Tensor, high: Tensor, cumsum: Tensor) -> tuple[Tensor, Tensor]:
        cdf = divide(cumsum.to(data.dtype), data.numel())
        top, bottom = (
            divide((cdf < share).sum().to(data.dtype), cumsum.numel()) * (high - low) + low
            for share in (self.max_percentile, 1 - self.min_percentile)
        )
        first, last = self.search_range
        count = int((last - first) // self.search_step) + 1
        factors = data.new_tensor([first + k * self.search_step for k in range(count)])
        if not self.with_offset:
            return divide(factors * torch.maximum(top.abs(), bottom.abs()), 127), torch.zeros_like(factors)
        bottom = bottom.clamp_max(0)
        scales = divide(factors * top.clamp_min(0) - bottom, 255)
        return scales, signed_offset(bottom, scales)
