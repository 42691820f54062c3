"""Fake quantization onto a given range, which slides until zero is a level."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qatkit import kernels
from qatkit.compat.checks import check_ordered
from qatkit.compat.mindspore.arithmetic import run_backward, shaped, with_zero_gradients
from qatkit.compat.mindspore.operator import Operator, bits_among
from qatkit.kernels import Grid


def range_grid(
    x: Tensor, groups: Sequence[int], low: Tensor, high: Tensor, bits: int, narrow_range: bool, symmetric: bool = False
) -> Grid:
    """Return the grid for ``x`` that is as wide as the range and has a level at zero. No width leaves only zero."""
    low, high = shaped(x, groups, low.detach(), high.detach())
    if symmetric:
        high = torch.maximum(-low, high)
        low = -high
    qmin, qmax = int(narrow_range), 2**bits - 1
    step = kernels.divide(high - low, qmax - qmin)
    scale = step.masked_fill(step == 0, 1)
    zero = kernels.round_by((qmin - low / scale).clamp(qmin, qmax), "up")
    lo, hi = (qmin - zero) * step, (qmax - zero) * step
    return Grid(scale, None, 0, qmax - qmin, "up", "bounds", shift=lo, step=step, bounds=(lo, hi))


class _FakeQuant(Operator):
    _checks = bits_among(4, 7, 8)
    num_bits: int
    symmetric: bool
    narrow_range: bool

    def _grid(self, x: Tensor, low: Tensor, high: Tensor) -> Grid:
        groups = self._groups(x, min=low, max=high)
        check_ordered(self.name, "min", low, "max", high)
        return range_grid(x, groups, low, high, self.num_bits, self.narrow_range, self.symmetric)


@dataclass(eq=False)
class FakeQuantPerLayer(_FakeQuant):
    """``(x, min, max) → y``, with ties rounded up. ``ema`` and ``ema_decay`` are checked and have no effect."""

    num_bits: int = 8
    ema: bool = False
    ema_decay: float = 0.999
    quant_delay: int = 0
    symmetric: bool = False
    narrow_range: bool = False
    training: bool = True

    def __call__(self, x: Tensor, min: Tensor, max: Tensor) -> Tensor:
        grid = self._grid(x, min, max)
        y = x.clone() if self.training and self._waits(self.quant_delay) else kernels.fake_quantize(x, grid)
        return with_zero_gradients(y, min, max)


@dataclass(eq=False)
class FakeQuantPerChannel(FakeQuantPerLayer):
    """``FakeQuantPerLayer`` with a range for each slice along ``channel_axis``."""

    channel_axis: int = 1


@dataclass(eq=False)
class FakeQuantPerLayerGrad(_FakeQuant):
    """``(g, x, min, max) → dx``: g where x lies on the grid or between its ends, else 0."""

    num_bits: int = 8
    quant_delay: int = 0
    symmetric: bool = False
    narrow_range: bool = False

    def __call__(self, g: Tensor, x: Tensor, min: Tensor, max: Tensor) -> Tensor:
        grid = self._grid(x, min, max)
        self._expect(x, x.shape, g=g)
        return g.to(x.dtype, copy=True) if self._waits(self.quant_delay) else run_backward(g, x, grid).input


@dataclass(eq=False)
class FakeQuantPerChannelGrad(FakeQuantPerLayerGrad):
    """The gradient of ``FakeQuantPerChannel``."""

    channel_axis: int = 1
