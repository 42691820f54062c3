"""Batch-norm folding, third part: from a convolution with folded weights to the batch norm's output."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from qatkit import kernels
from qatkit.compat.mindspore.arithmetic import along, like, shaped, total, with_zero_gradients
from qatkit.compat.mindspore.fold_statistics import FoldOperator, always
from qatkit.compat.mindspore.operator import Check
from qatkit.support.errors import QuantizationError


def _in_force(x: Tensor, live: Tensor, *statistics: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Given σb, μb, σr and μr, return the mean and deviation to normalize by, and σr."""
    batch_std, batch_mean, running_std, running_mean = shaped(x, along(x), *statistics)
    return torch.where(live, batch_mean, running_mean), torch.where(live, batch_std, running_std), running_std


def _rescaled(x: Tensor, live: Tensor, std: Tensor, running_std: Tensor) -> Tensor:
    return (kernels.widen(x) * torch.where(live, running_std, 1)).div_(torch.where(live, std, 1))


def _sums(g: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    g = kernels.widen(g)
    return total(g, along(x)), total(g * x, along(x))


def _gradients(
    g: Tensor, sums: tuple[Tensor, Tensor], gamma: Tensor, live: Tensor, *statistics: Tensor
) -> tuple[Tensor, ...]:
    """Return the gradients of σb, μb, beta, gamma and x, given Σ g and Σ g·x."""
    mean, std, running_std = _in_force(g, live, *statistics)
    a, b, weight = shaped(g, along(g), *sums, gamma)
    return (
        like(torch.where(live, (a * weight * mean - b * running_std) / (std * std), 0), statistics[0]),
        like(torch.where(live, -a * weight / std, 0), statistics[1]),
        like(a, gamma).clone(),
        like(-a * mean / std, gamma),
        _rescaled(g, live, std, running_std).to(g.dtype),
    )


class OutputCorrection(torch.autograd.Function):
    """Given σb, μb, σr and μr, returns ``x·σr/σb + beta − gamma·μb/σb`` if live, else ``x + beta − gamma·μr/σr``."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, beta: Tensor, gamma: Tensor, live: Tensor, *statistics: Tensor) -> Tensor:
        ctx.save_for_backward(x, gamma, live, *statistics)
        mean, std, running_std = _in_force(x, live, *statistics)
        beta, gamma = shaped(x, along(x), beta, gamma)
        y = _rescaled(x, live, std, running_std).add_(beta) - gamma * mean / std
        return kernels.narrow(y, x.dtype)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, gamma, live, *statistics = ctx.saved_tensors
        dstd, dmean, dbeta, dgamma, dx = _gradients(g, _sums(g, x), gamma, live, *statistics)
        return dx, dbeta, dgamma, None, dstd, dmean, None, None


@dataclass(eq=False)
class _Output(FoldOperator):
    freeze_bn: int = 0


class BatchNormFold2(_Output):
    """``(x, beta, gamma, σb, μb, σr, μr, global_step) → y``. Each deviation comes before its mean."""

    def __call__(
        self,
        x: Tensor,
        beta: Tensor,
        gamma: Tensor,
        batch_std: Tensor,
        batch_mean: Tensor,
        running_std: Tensor,
        running_mean: Tensor,
        global_step: Tensor,
    ) -> Tensor:
        self._check(x, beta=beta, gamma=gamma, batch_std=batch_std, batch_mean=batch_mean)
        self._check(x, running_std=running_std, running_mean=running_mean)
        running = running_std.detach(), running_mean.detach()
        y = OutputCorrection.apply(x, beta, gamma, self._live(x, global_step), batch_std, batch_mean, *running)
        return with_zero_gradients(y, running_std, running_mean)


class BatchNormFold2D(_Output):
    """``(x, beta, gamma, σb, μb, σr) → y``. It never freezes."""

    def __call__(
        self, x: Tensor, beta: Tensor, gamma: Tensor, batch_std: Tensor, batch_mean: Tensor, running_std: Tensor
    ) -> Tensor:
        self._check(x, beta=beta, gamma=gamma, batch_std=batch_std, batch_mean=batch_mean, running_std=running_std)
        running = running_std.detach(), torch.zeros_like(running_std)
        y = OutputCorrection.apply(x, beta, gamma, always(x), batch_std, batch_mean, *running)
        return with_zero_gradients(y, running_std)


class BatchNormFold2Grad(_Output):
    """``(g, x, gamma, σb, μb, σr, μr, global_step) → (dσb, dμb, dbeta, dgamma, dx)``."""

    def __call__(
        self,
        g: Tensor,
        x: Tensor,
        gamma: Tensor,
        batch_std: Tensor,
        batch_mean: Tensor,
        running_std: Tensor,
        running_mean: Tensor,
        global_step: Tensor,
    ) -> tuple[Tensor, ...]:
        self._check(x, gamma=gamma, batch_std=batch_std, batch_mean=batch_mean)
        self._check(x, running_std=running_std, running_mean=running_mean)
        self._expect(x, x.shape, g=g)
        live = self._live(x, global_step)
        return _gradients(g, _sums(g, x), gamma, live, batch_std, batch_mean, running_std, running_mean)


def _check_flag_or_step(owner: str, name: str, value: Any) -> None:
    if not isinstance(value, int):
        raise QuantizationError(f"{owner}: {name} must be a bool or an integer, not {value!r}")


@dataclass(eq=False)
class _SplitGrad(FoldOperator):
    _checks: ClassVar[dict[str, Check]] = {"freeze_bn": _check_flag_or_step}
    freeze_bn: int = False


class BatchNormFold2GradReduce(_SplitGrad):
    """``(g, x) → (Σ g, Σ g·x)``, per channel."""

    def __call__(self, g: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        self._check(x)
        self._expect(x, x.shape, g=g)
        g_sum, gx_sum = _sums(g, x)
        return g_sum.flatten().to(g.dtype, copy=True), gx_sum.flatten().to(g.dtype)


class BatchNormFold2GradD(_SplitGrad):
    """``(g, Σ g, Σ g·x, gamma, σb, μb, σr) → (dσb, dμb, dgamma, dx)``. It never freezes."""

    def __call__(
        self,
        g: Tensor,
        g_sum: Tensor,
        gx_sum: Tensor,
        gamma: Tensor,
        batch_std: Tensor,
        batch_mean: Tensor,
        running_std: Tensor,
    ) -> tuple[Tensor, ...]:
        self._check(g, "g", g_sum=g_sum, gx_sum=gx_sum, gamma=gamma)
        self._check(g, "g", batch_std=batch_std, batch_mean=batch_mean, running_std=running_std)
        statistics = batch_std, batch_mean, running_std, torch.zeros_like(running_std)
        dstd, dmean, _, dgamma, dx = _gradients(g, (g_sum, gx_sum), gamma, always(g), *statistics)
        return dstd, dmean, dgamma, dx
