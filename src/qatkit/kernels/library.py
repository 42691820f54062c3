"""The kernels as ``torch.library`` operators, which is how torch.compile and torch.export see them.

Eager calls go to the backends directly: the dispatcher would cost more than a small tensor's kernel.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qatkit.kernels.dispatch import backend_for
from qatkit.kernels.grid import Grid, Levels
from qatkit.kernels.layout import with_strides
from qatkit.kernels.reference import arithmetic_dtype, divide, gradients

_GRID = (
    "Tensor scale, Tensor? zero_point, Tensor? shift, Tensor? gain, Tensor? step, Tensor? low, Tensor? high, "
    "Tensor? qmin_tensor, Tensor? qmax_tensor, float qmin, float qmax, str rounding, str inside, float[]? clip, "
    'str levels="int"'
)
_TENSORS = 9

_library = torch.library.Library("qatkit", "FRAGMENT")
_library.define(f"fake_quantize(Tensor x, {_GRID}) -> Tensor")
_library.define(f"fake_quantize_backward(Tensor g, Tensor x, {_GRID}) -> (Tensor, Tensor, Tensor, Tensor)")
_library.define("min_max(Tensor x, SymInt[] shape) -> (Tensor, Tensor)")
_library.define("divide(Tensor x, float number) -> Tensor")


def flatten(grid: Grid) -> tuple[Any, ...]:
    """Return ``grid`` as the operators' arguments."""
    limits = (grid.qmin, grid.qmax)
    return (
        *(grid.scale, grid.zero_point, grid.shift, grid.gain, grid.step, *(grid.bounds or (None, None))),
        *(limit if isinstance(limit, Tensor) else None for limit in limits),
        *(0.0 if isinstance(limit, Tensor) else float(limit) for limit in limits),
        *(grid.rounding, grid.inside, grid.clip and list(grid.clip), grid.levels),
    )


def unflatten(fields: Sequence[Any]) -> Grid:
    scale, zero_point, shift, gain, step, low, high, qmin_tensor, qmax_tensor = fields[:_TENSORS]
    qmin, qmax, rounding, inside, clip, *rest = fields[_TENSORS:]
    levels: Levels = rest[0] if rest else "int"  # The dispatcher leaves out a last argument that has its default.
    if rounding == "e4m3":  # As programs that were exported before there was ``levels`` spell it.
        rounding, levels = "even", "e4m3"
    limits = (qmin if qmin_tensor is None else qmin_tensor, qmax if qmax_tensor is None else qmax_tensor)
    bounds = None if low is None else (low, high)
    return Grid(scale, zero_point, *limits, rounding, inside, clip and tuple(clip), shift, gain, step, bounds, levels)


def parameter_gradients(grid: Grid, residual: Tensor, below: Tensor, above: Tensor) -> tuple[Any, Any, Any]:
    """Return the gradients of the scale, the zero point and the shift, from a backward kernel's sums."""
    if grid.zero_point is None and grid.shift is None:
        return residual, None, None
    outside = below + above
    return (
        residual,
        None if grid.zero_point is None else _sum_like((grid.scale * outside).neg_(), grid.zero_point),
        None if grid.shift is None else _sum_like(outside, grid.shift),
    )


def _sum_like(values: Tensor, like: Tensor) -> Tensor:
    return values if values.shape == like.shape else values.sum().reshape(like.shape)


def _laid_out_like(y: Tensor, x: Tensor) -> Tensor:
    # Compiled code relies on the strides that the fake kernels promise.
    return with_strides(y, x.shape, torch.empty_like(x, device="meta").stride())


def _forward(x: Tensor, *fields: Any) -> Tensor:
    grid = unflatten(fields)
    return _laid_out_like(backend_for(x, *grid.tensors()).quantize(x, grid).values, x)


def _backward(g: Tensor, x: Tensor, *fields: Any) -> tuple[Tensor, ...]:
    grid = unflatten(fields)
    dx, *sums = backend_for(x, g, *grid.tensors()).gradients(g, x, grid)
    return _laid_out_like(dx, x), *(part.clone(memory_format=torch.contiguous_format) for part in sums)


def _min_max(x: Tensor, shape: Sequence[int]) -> tuple[Tensor, ...]:
    return tuple(part.clone(memory_format=torch.contiguous_format) for part in backend_for(x).min_max(x, shape))


_library.impl("fake_quantize", _forward, "CompositeExplicitAutograd")
_library.impl("fake_quantize_backward", _backward, "CompositeExplicitAutograd")
_library.impl("min_max", _min_max, "CompositeExplicitAutograd")
_library.impl("divide", divide, "CompositeExplicitAutograd")


@torch.library.register_fake("qatkit::fake_quantize", lib=_library)
def _(x: Tensor, *fields: Any) -> Tensor:
    return torch.empty_like(x)


@torch.library.register_fake("qatkit::fake_quantize_backward", lib=_library)
def _(g: Tensor, x: Tensor, scale: Tensor, *fields: Any) -> tuple[Tensor, ...]:
    return torch.empty_like(x), *(x.new_empty(scale.shape, dtype=arithmetic_dtype(x)) for _ in range(3))


@torch.library.register_fake("qatkit::min_max", lib=_library)
def _(x: Tensor, shape: Sequence[int]) -> tuple[Tensor, ...]:
    return tuple(x.new_full(shape, math.inf, dtype=arithmetic_dtype(x)) for _ in range(2))


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[: 1 + _TENSORS])
    ctx.constants = inputs[1 + _TENSORS :]


def _differentiate(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
    x, *tensors = ctx.saved_tensors
    fields = (*tensors, *ctx.constants)
    if torch.is_grad_enabled():  # For a second derivative the products have to be PyTorch's.
        dx, *sums = gradients(g, x, unflatten(fields))
    else:
        dx, *sums = torch.ops.qatkit.fake_quantize_backward(g, x, *fields)
    results = (dx, *parameter_gradients(unflatten(fields), *sums))
    return *(r if need else None for r, need in zip(results, ctx.needs_input_grad, strict=False)), *[None] * 12


torch.library.register_autograd("qatkit::fake_quantize", _differentiate, setup_context=_save, lib=_library)
torch.library.register_autograd(
    "qatkit::divide",
    lambda ctx, g: (g / ctx.number, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "number", inputs[1]),
    lib=_library,
)
