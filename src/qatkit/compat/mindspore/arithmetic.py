"""Small tensor helpers that keep precision and autograd the same in every operator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qatkit import kernels
from qatkit.kernels import Gradients, Grid, reference
from qatkit.support.torch_internals import is_exporting

EPSILON = 2.0**-23
"""The least step that ULQ, ARQ and IFMR accept."""


def along(x: Tensor, axis: int = 1) -> tuple[int, ...]:
    """Return the shape in which a vector broadcasts along an axis of ``x``, by default that of the channels."""
    return (x.shape[axis], *[1] * (x.dim() - axis - 1))


def shaped(x: Tensor, shape: Sequence[int], *vectors: Tensor) -> list[Tensor]:
    """Return ``vectors`` in ``shape`` and in the type that the arithmetic on ``x`` runs in."""
    dtype = kernels.arithmetic_dtype(x)
    return [vector.to(dtype).reshape(shape) for vector in vectors]


def total(x: Tensor, groups: Sequence[int]) -> Tensor:
    """Return the sum of each group, in the shape ``groups`` and in at least float32."""
    return kernels.widen(x).sum_to_size(groups)


def like(values: Tensor, vector: Tensor) -> Tensor:
    """Undo ``shaped``: return ``values`` in the shape and type of ``vector``."""
    return values.reshape(vector.shape).to(vector.dtype)


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def with_zero_gradients(y: Tensor, *inputs: Tensor) -> Tensor:
    """Return ``y``, tied to ``inputs`` so that they get zeros for a gradient. DDP waits for every parameter's."""
    for tensor in inputs:
        if needs_gradient(tensor):
            # An empty sum is zero whatever the tensor holds, which a product with zero is not.
            y = y + tensor.reshape(-1)[:0].sum().to(y.dtype)
    return y


def run_backward(g: Tensor, x: Tensor, grid: Grid) -> Gradients:
    """Run the backward kernel; for a second derivative, the one that autograd can see through."""
    return (reference.gradients if needs_gradient(g) else kernels.gradients)(g.to(x.dtype), x, grid)


def differentiable(formula: Callable[..., Tensor], derivatives: Callable[..., tuple[Tensor, ...]]) -> Any:
    """Make a Function of ``formula(x, a, b, settings)``. ``derivatives`` takes g first, and may leave b's out."""

    class Formula(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, a: Tensor, b: Tensor, settings: tuple[Any, ...]) -> Tensor:
            ctx.save_for_backward(x, a, b)
            ctx.settings = settings
            return formula(x, a, b, settings)

        @staticmethod
        def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
            return (*derivatives(g, *ctx.saved_tensors, ctx.settings), None, None)[:4]

    return Formula


_library = torch.library.Library("qatkit", "FRAGMENT")
_library.define("snapshot(Tensor state) -> Tensor")
_library.impl("snapshot", torch.clone, "CompositeExplicitAutograd")


def snapshot(state: Tensor) -> Tensor:
    """Return a detached copy that backward can rely on.

    torch.compile would drop a plain ``clone`` and recompute from the tensor itself in backward, after it has changed.
    It can't see through an operator of our own.
    """
    if torch.compiler.is_compiling() and not is_exporting():
        return torch.ops.qatkit.snapshot(state.detach())
    return state.detach().clone()
