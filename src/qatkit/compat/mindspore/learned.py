"""Fake quantization with a learned clipping bound, ``alpha``, and ``quant_max`` steps between it and zero."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qatkit import kernels
from qatkit.compat.checks import check_tensor, has_readable_values
from qatkit.compat.mindspore.arithmetic import (
    differentiable,
    like,
    needs_gradient,
    run_backward,
    shaped,
    total,
    with_zero_gradients,
)
from qatkit.compat.mindspore.operator import Operator
from qatkit.kernels import Grid
from qatkit.support.errors import QuantizationError

_LEAST_ALPHA = 1e-6
_Settings = tuple[tuple[int, ...], bool]  # The shape in which alpha broadcasts, and neg_trunc.


def _grid(x: Tensor, alpha: Tensor, quant_max: Tensor, settings: _Settings) -> Grid:
    groups, neg_trunc = settings
    (bound,), (top,) = shaped(x, groups, alpha.detach()), shaped(x, (1,), quant_max.detach())
    bound = bound.masked_fill(bound.abs() < _LEAST_ALPHA, _LEAST_ALPHA)
    other = torch.zeros_like(bound) if neg_trunc else -bound
    qmin, qmax = 0 if neg_trunc else kernels.round_by(-top, "up"), kernels.round_by(top, "up")
    bounds = torch.minimum(bound, other), torch.maximum(bound, other)
    return Grid(bound, None, qmin, qmax, "up", "bounds", gain=top, step=bound / top, bounds=bounds)


def _grid_gradients(g: Tensor, x: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """Return dx, and alpha's gradient in the shape of the grid's scale."""
    dx, residual, below, above = run_backward(g, x, grid)
    assert grid.gain is not None
    mirrored = grid.scale < 0
    under, over = torch.where(mirrored, above, below), torch.where(mirrored, below, above)
    # The kernel weighs a clipped element by its code, and the rule by ±quant_max: under neg_trunc these differ.
    return dx, (residual + (grid.gain - grid.qmax) * over - (grid.gain + grid.qmin) * under) / grid.gain


def _gradients(g: Tensor, x: Tensor, alpha: Tensor, quant_max: Tensor, settings: _Settings) -> tuple[Tensor, Tensor]:
    dx, dalpha = _grid_gradients(g, x, _grid(x, alpha, quant_max, settings))
    return dx, like(dalpha, alpha)


def _quantize(x: Tensor, alpha: Tensor, quant_max: Tensor, settings: _Settings) -> Tensor:
    return kernels.fake_quantize(x, _grid(x, alpha, quant_max, settings))


_LearnedBound = differentiable(_quantize, _gradients)


class _LearnedScale(Operator):
    neg_trunc: bool

    def _check(self, x: Tensor, alpha: Tensor, quant_max: Tensor) -> _Settings:
        """Check the inputs, and return the rest of the grid's arguments."""
        groups = self._groups(x, alpha=alpha)
        check_tensor(self.name, "quant_max", quant_max, device=x.device)
        if quant_max.numel() != 1:
            raise QuantizationError(f"{self.name}: quant_max must have one element, not shape {list(quant_max.shape)}")
        if has_readable_values(quant_max) and not quant_max.item() > 0:
            raise QuantizationError(f"{self.name}: quant_max must be above 0, not {quant_max.item():g}")
        return groups, self.neg_trunc


@dataclass(eq=False)
class FakeLearnedScaleQuantPerLayer(_LearnedScale):
    """``(x, alpha, quant_max) → y``: x clipped to ±alpha, or to [0, alpha] with ``neg_trunc``, ties rounded up."""

    quant_delay: int = 0
    neg_trunc: bool = False
    training: bool = True

    def __call__(self, x: Tensor, alpha: Tensor, quant_max: Tensor) -> Tensor:
        settings = self._check(x, alpha, quant_max)
        if self.training and self._waits(self.quant_delay):
            y = with_zero_gradients(x.clone(), alpha)
        elif needs_gradient(alpha):
            y = _LearnedBound.apply(x, alpha, quant_max.detach(), settings)
        else:
            y = _quantize(x, alpha, quant_max, settings)
        return with_zero_gradients(y, quant_max)


@dataclass(eq=False)
class FakeLearnedScaleQuantPerChannel(FakeLearnedScaleQuantPerLayer):
    """``FakeLearnedScaleQuantPerLayer`` with an alpha for each slice along ``channel_axis``."""

    channel_axis: int = 1


@dataclass(eq=False)
class FakeLearnedScaleQuantPerLayerGrad(_LearnedScale):
    """``(g, x, alpha, quant_max) → (dx, dalpha)``."""

    quant_delay: int = 0
    neg_trunc: bool = False

    def __call__(self, g: Tensor, x: Tensor, alpha: Tensor, quant_max: Tensor) -> tuple[Tensor, Tensor]:
        settings = self._check(x, alpha, quant_max)
        self._expect(x, x.shape, g=g)
        if self._waits(self.quant_delay):
            return g.to(x.dtype, copy=True), torch.zeros_like(alpha)
        return _gradients(g, x, alpha, quant_max, settings)


@dataclass(eq=False)
class FakeLearnedScaleQuantPerChannelGrad(FakeLearnedScaleQuantPerLayerGrad):
    """The gradients of ``FakeLearnedScaleQuantPerChannel``."""

    channel_axis: int = 1


@dataclass(eq=False)
class FakeLearnedScaleQuantPerLayerGradD(_LearnedScale):
    """``(g, x, alpha, quant_max) → (dx, e)``, where e holds each element's term of dalpha."""

    neg_trunc: bool = False

    def __call__(self, g: Tensor, x: Tensor, alpha: Tensor, quant_max: Tensor) -> tuple[Tensor, Tensor]:
        grid = _grid(x, alpha, quant_max, self._check(x, alpha, quant_max))
        self._expect(x, x.shape, g=g)
        dx, terms = _grid_gradients(g, x, grid.map(lambda field: field.expand(x.shape)))
        return dx, terms.to(x.dtype)


@dataclass(eq=False)
class FakeLearnedScaleQuantPerChannelGradD(FakeLearnedScaleQuantPerLayerGradD):
    """``FakeLearnedScaleQuantPerLayerGradD`` with an alpha for each slice along ``channel_axis``."""

    channel_axis: int = 1


class FakeLearnedScaleQuantPerLayerGradDReduce(Operator):
    """``(e) → dalpha``, the sum of the terms."""

    def __call__(self, e: Tensor) -> Tensor:
        groups = self._groups(e, "e")
        return total(e, groups).flatten().to(e.dtype, copy=True)


@dataclass(eq=False)
class FakeLearnedScaleQuantPerChannelGradDReduce(FakeLearnedScaleQuantPerLayerGradDReduce):
    """``(e) → dalpha``, the sum of the terms of each slice along ``channel_axis``."""

    channel_axis: int = 1
