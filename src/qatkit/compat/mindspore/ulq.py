"""ULQ: 8-bit activations between two learned clamps."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qatkit import kernels
from qatkit.compat.checks import check_tensor
from qatkit.compat.mindspore.arithmetic import EPSILON, shaped
from qatkit.compat.mindspore.operator import Operator, bits_among
from qatkit.kernels import Grid, divide

_STEPS = 255


def _input_gradient(g: Tensor, min_mask: Tensor, max_mask: Tensor) -> Tensor:
    return g * torch.logical_and(min_mask, max_mask)


def _clamp_gradient(g: Tensor, mask: Tensor, signed_loss: Tensor) -> Tensor:
    terms = kernels.widen(g) * (mask.logical_not() + kernels.widen(signed_loss))
    return terms.sum().float().reshape([1] * g.dim())


class _LearnedClamps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, clamp_min: Tensor, clamp_max: Tensor, fixed_min: bool) -> tuple[Tensor, ...]:
        low, high = shaped(x, (), clamp_min.detach(), clamp_max.detach())
        low = torch.zeros_like(low) if fixed_min else low.clamp_max(0)
        scale = divide(high.clamp_min(_STEPS * EPSILON) - low, _STEPS)
        start = low / scale
        offset = kernels.round_by(start, "even")
        y = kernels.fake_quantize(x, Grid(scale, -offset, 0, _STEPS, inside="all"))
        wide = kernels.widen(x)
        min_mask, max_mask = wide >= scale * offset, wide <= scale * (offset + _STEPS)
        ratio = torch.where(min_mask & max_mask, wide / scale, start)
        loss = divide(kernels.round_by(ratio, "even") - ratio, _STEPS).to(x.dtype)
        ctx.mark_non_differentiable(min_mask, max_mask, loss)
        ctx.save_for_backward(min_mask, max_mask, loss)
        return y, min_mask, max_mask, loss

    @staticmethod
    def backward(ctx: Any, g: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        min_mask, max_mask, loss = ctx.saved_tensors
        dmin = _clamp_gradient(g, min_mask, -loss) if ctx.needs_input_grad[1] else None
        dmax = _clamp_gradient(g, max_mask, loss) if ctx.needs_input_grad[2] else None
        return _input_gradient(g, min_mask, max_mask), dmin, dmax, None


@dataclass(eq=False)
class ActsULQ(Operator):
    """``(x, clamp_min, clamp_max) → (y, min_mask, max_mask, loss)``. A mask is true where x is not clipped."""

    _checks = bits_among(8)
    fixed_min: bool = False
    num_bits: int = 8

    def __call__(self, x: Tensor, clamp_min: Tensor, clamp_max: Tensor) -> tuple[Tensor, ...]:
        check_tensor(self.name, "x", x)
        self._expect(x, [1] * x.dim(), clamp_min=clamp_min, clamp_max=clamp_max)
        # Learned clamps may cross. Each is held to its own side of zero, so that is no error.
        return _LearnedClamps.apply(x, clamp_min, clamp_max, self.fixed_min)


class _UlqGrad(Operator):
    def _check(self, g: Tensor, **masks: Tensor) -> None:
        check_tensor(self.name, "g", g)
        for name, mask in masks.items():
            check_tensor(self.name, name, mask, shape=g.shape, dtypes=None, device=g.device)


class ActsULQInputGrad(_UlqGrad):
    """``(g, min_mask, max_mask) → dx``: g where both masks hold, else 0."""

    def __call__(self, g: Tensor, min_mask: Tensor, max_mask: Tensor) -> Tensor:
        self._check(g, min_mask=min_mask, max_mask=max_mask)
        return _input_gradient(g, min_mask, max_mask)


class ActULQClampMinGrad(_UlqGrad):
    """``(g, min_mask, loss) → Σ g·([not min_mask] − loss)``, in float32."""

    def __call__(self, g: Tensor, min_mask: Tensor, loss: Tensor) -> Tensor:
        self._check(g, min_mask=min_mask)
        self._expect(g, g.shape, loss=loss)
        return _clamp_gradient(g, min_mask, -loss)


class ActULQClampMaxGrad(_UlqGrad):
    """``(g, max_mask, loss) → Σ g·([not max_mask] + loss)``, in float32."""

    def __call__(self, g: Tensor, max_mask: Tensor, loss: Tensor) -> Tensor:
        self._check(g, max_mask=max_mask)
        self._expect(g, g.shape, loss=loss)
        return _clamp_gradient(g, max_mask, loss)
