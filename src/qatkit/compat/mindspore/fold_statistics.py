"""Batch-norm folding, first part: the mean and standard deviation of the batch, and their running values."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qatkit import kernels
from qatkit.compat.checks import check_tensor
from qatkit.compat.mindspore.arithmetic import along, like, shaped, snapshot, with_zero_gradients
from qatkit.compat.mindspore.operator import Operator
from qatkit.support.errors import QuantizationError


def _count(x: Tensor) -> int:
    return x.shape[0] * math.prod(x.shape[2:])


def always(x: Tensor, live: bool = True) -> Tensor:
    """Return a constant for the ``live`` arguments, which are tensors so that no step is read in Python."""
    return torch.full((), live, dtype=torch.bool, device=x.device)


def deviation(variance: Tensor, epsilon: float) -> Tensor:
    return (kernels.widen(variance.detach()) + epsilon).sqrt().to(variance.dtype)


def _gradient(dmean: Tensor, dstd: Tensor, x: Tensor, mean: Tensor, std: Tensor, live: Tensor) -> Tensor:
    dmean, dstd, mean, std = shaped(x, along(x), dmean, dstd, mean, std)
    return torch.where(live, (dmean + dstd * (kernels.widen(x) - mean) / std) / _count(x), 0).to(x.dtype)


class _BatchStatistics(torch.autograd.Function):
    """Returns the mean and standard deviation, or 0 and 1 if frozen, as functions of x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mean: Tensor, std: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = torch.where(live, mean, 0), torch.where(live, std, 1)
        ctx.save_for_backward(x, mean, std, live)
        return mean, std

    @staticmethod
    def backward(ctx: Any, dmean: Tensor, dstd: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return _gradient(dmean, dstd, *ctx.saved_tensors), None, None, None


def _fold(
    x: Tensor,
    mean_and_variance: tuple[Tensor, Tensor],
    mean: Tensor,
    variance: Tensor,
    live: Tensor,
    momentum: float | Tensor,
    epsilon: float,
) -> tuple[Tensor, ...]:
    """Return μb, σb, μr, σr and the next running mean and variance, given the batch's mean and biased variance."""
    batch_mean, batch_variance = mean_and_variance
    n = _count(x)
    mean, variance = snapshot(mean), snapshot(variance)
    old_mean, old_variance = shaped(x, (-1,), mean, variance)
    unbiased = batch_variance * (n / (n - 1) if n > 1 else 0)
    return (
        *_BatchStatistics.apply(x, like(batch_mean, mean), like(deviation(batch_variance, epsilon), variance), live),
        mean,
        deviation(variance, epsilon),
        like(momentum * old_mean + (1 - momentum) * batch_mean, mean),
        like(momentum * old_variance + (1 - momentum) * unbiased, variance),
    )


def track_statistics(
    x: Tensor, mean: Tensor, variance: Tensor, live: Tensor, momentum: float | Tensor, epsilon: float
) -> tuple[Tensor, ...]:
    """Return μb, σb, μr and σr, and then, if ``live``, move ``mean`` and ``variance`` in place."""
    axes = [0, *range(2, x.dim())]
    wide = kernels.widen(x.detach())
    centre = wide.mean(axes, keepdim=True)
    mean_and_variance = centre.flatten(), (wide - centre).square_().mean(axes)
    *statistics, next_mean, next_variance = _fold(x, mean_and_variance, mean, variance, live, momentum, epsilon)
    with torch.no_grad():
        mean.copy_(torch.where(live, next_mean, mean))
        variance.copy_(torch.where(live, next_variance, variance))
    return tuple(statistics)


class FoldOperator(Operator):
    """An operator on ``[N, C, ...]`` tensors that may be frozen by a step count."""

    freeze_bn: int

    def _check(self, x: Tensor, name: str = "x", /, **vectors: Tensor) -> None:
        check_tensor(self.name, name, x, min_rank=2)
        self._expect(x, (x.shape[1],), **vectors)

    def _live(self, x: Tensor, global_step: Tensor) -> Tensor:
        check_tensor(self.name, "global_step", global_step, dtypes=(torch.int32,))
        if global_step.dim() != 1 or global_step.numel() == 0:
            shape = list(global_step.shape)
            raise QuantizationError(f"{self.name}: global_step must be a vector holding the step, not of shape {shape}")
        # In int32 a larger freeze_bn would wrap around.
        return (snapshot(global_step)[0].long() < min(self.freeze_bn, 2**31)).to(x.device)


@dataclass(eq=False)
class _Statistics(FoldOperator):
    momentum: float = 0.9
    epsilon: float = 1e-5
    is_training: bool = True
    freeze_bn: int = 0

    def _check(self, x: Tensor, name: str = "x", /, **vectors: Tensor) -> None:
        super()._check(x, name, **vectors)
        if _count(x) == 0:
            raise QuantizationError(f"{self.name}: x, of shape {list(x.shape)}, has no values to take statistics of")


class BatchNormFold(_Statistics):
    """``(x, mean, variance, global_step) → (μb, σb, μr, σr)``. Until it freezes, it updates its inputs in place."""

    def __call__(self, x: Tensor, mean: Tensor, variance: Tensor, global_step: Tensor) -> tuple[Tensor, ...]:
        self._check(x, mean=mean, variance=variance)
        live = self._live(x, global_step)
        if self.is_training:
            batch_mean, batch_std, *running = track_statistics(x, mean, variance, live, self.momentum, self.epsilon)
        else:
            blank = torch.zeros_like(mean), torch.ones_like(variance)
            batch_mean, batch_std = _BatchStatistics.apply(x, *blank, always(x, False))
            running = [mean.detach().clone(), deviation(variance, self.epsilon)]
        return with_zero_gradients(batch_mean, mean, variance), with_zero_gradients(batch_std, mean, variance), *running


class BatchNormFoldD(_Statistics):
    """``(x, x_sum, x_square_sum, mean, variance) → (y, μb, σb, μr, σr, mean_updated, variance_updated)``.

    It never freezes and writes to no input.
    """

    def __call__(
        self, x: Tensor, x_sum: Tensor, x_square_sum: Tensor, mean: Tensor, variance: Tensor
    ) -> tuple[Tensor, ...]:
        self._check(x, x_sum=x_sum, x_square_sum=x_square_sum, mean=mean, variance=variance)
        sums = shaped(x, (-1,), x_sum.detach(), x_square_sum.detach())
        first, second = (kernels.divide(part, _count(x)) for part in sums)
        results = _fold(x, (first, second - first * first), mean, variance, always(x), self.momentum, self.epsilon)
        batch = [with_zero_gradients(result, x_sum, x_square_sum, mean, variance) for result in results[:2]]
        return x.clone(), *batch, *results[2:]


@dataclass(eq=False)
class _StatisticsGrad(FoldOperator):
    epsilon: float = 1e-5
    is_training: bool = True
    freeze_bn: int = 0


class BatchNormFoldGrad(_StatisticsGrad):
    """``(dμb, dσb, x, μb, σb, global_step) → dx``, which is zero once frozen."""

    def __call__(
        self,
        d_batch_mean: Tensor,
        d_batch_std: Tensor,
        x: Tensor,
        batch_mean: Tensor,
        batch_std: Tensor,
        global_step: Tensor,
    ) -> Tensor:
        self._check(x, d_batch_mean=d_batch_mean, d_batch_std=d_batch_std, batch_mean=batch_mean, batch_std=batch_std)
        live = self._live(x, global_step) & self.is_training
        return _gradient(d_batch_mean, d_batch_std, x, batch_mean, batch_std, live)


class BatchNormFoldGradD(_StatisticsGrad):
    """``(dμb, dσb, x, μb, σb) → dx``. It never freezes."""

    def __call__(
        self, d_batch_mean: Tensor, d_batch_std: Tensor, x: Tensor, batch_mean: Tensor, batch_std: Tensor
    ) -> Tensor:
        self._check(x, d_batch_mean=d_batch_mean, d_batch_std=d_batch_std, batch_mean=batch_mean, batch_std=batch_std)
        return _gradient(d_batch_mean, d_batch_std, x, batch_mean, batch_std, always(x))
