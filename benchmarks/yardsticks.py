"""What the fused kernels are held against, besides PyTorch's built-in ops."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import devices
from qatkit.kernels import reference
from qatkit.kernels.grid import Grid


class CopyLimit(torch.autograd.Function):
    """Moves the bytes of fake quantization through autograd, with next to no arithmetic."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return upstream * ctx.saved_tensors[0]


class _Reference(torch.autograd.Function):
    """The reference kernels alone, so that the compiler sees plain operators and fuses them its own way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, zero: Tensor, qmin: int, qmax: int) -> Tensor:
        ctx.limits, ctx.learned = (qmin, qmax), scale.requires_grad
        y, mask = reference.quantize(x, Grid(scale, zero, qmin, qmax), mask=not ctx.learned)[:2]
        ctx.save_for_backward(*((x, scale, zero) if ctx.learned else (mask,)))
        return y

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.learned:
            return reference.masked(upstream, *ctx.saved_tensors), None, None, None, None
        x, scale, zero = ctx.saved_tensors
        dx, dscale, below, above = reference.gradients(upstream, x, Grid(scale, zero, *ctx.limits))
        return dx, dscale, -scale * (below + above), None, None


def _reference(x: Tensor, scale: Tensor, zero: Tensor, qmin: int, qmax: int, axis: int | None) -> Tensor:
    shape = [-1 if index == axis else 1 for index in range(x.dim())]
    return _Reference.apply(x, scale.view(shape), zero.view(shape).float(), qmin, qmax)


def compiled_reference() -> Callable[..., Tensor]:
    """Return ``torch.compile`` of the reference, which takes ``qatkit.fake_quantize``'s arguments."""
    return torch.compile(_reference, fullgraph=True, dynamic=False)


def copy_bandwidth(device: torch.device) -> float:
    """Return the bytes read and written per second by a copy that is too large for any cache."""
    source = torch.zeros(1 << 27, device=device)
    copy = partial(torch.empty_like(source).copy_, source)
    return 2 * source.nbytes / devices.seconds_per_call({"copy": copy}, device, rounds=3, calls=1)["copy"]
