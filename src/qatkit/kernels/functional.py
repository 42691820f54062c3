"""The kernels as the rest of qatkit calls them: on the right backend, visible to tracers, and differentiable."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from qatkit.kernels import library, per_tensor, reference
from qatkit.kernels.dispatch import backend_for, has_memory, is_traced
from qatkit.kernels.grid import Codes, Gradients, Grid, Quantized, fits_a_byte
from qatkit.kernels.layout import BitMask, check_seen
from qatkit.kernels.ownership import counting, is_sole_holder
from qatkit.support.torch_internals import bare_apply, in_transform, is_exporting, owns_storage


def fake_quantize(
    x: Tensor,
    grid: Grid,
    *,
    inplace: bool = False,
    seen: Tensor | None = None,
    codes: Codes | None = None,
    compact: bool = False,
) -> Tensor:
    """Put ``x`` on ``grid``, with gradients for x and, if they ask for one, the scale, zero point and shift.

    The scale's gradient is ``Gradients.residual``, which is its derivative for grids without ``gain`` and ``step``.
    ``seen`` is updated as by ``observe``, and ``codes`` filled, in the same pass. With ``compact``, the backward of one
    learned scale keeps 17 bits for each element of a large ``x``, and not x itself.
    """
    if has_torch_function_unary(x):  # One call to a TorchFunctionMode, which is how export finds hand-placed layers.
        return handle_torch_function(
            fake_quantize, (x,), x, grid, inplace=inplace, seen=seen, codes=codes, compact=compact
        )
    if is_traced() or in_transform():
        if seen is not None:
            observe(x if grid.clip is None else x.clamp(*grid.clip), seen)
        given = x.clone() if inplace else x
        if is_traced():
            y = torch.ops.qatkit.fake_quantize(given, *library.flatten(grid))
        else:
            y = reference.straight_through(given, grid)
        return x.copy_(y) if inplace else y
    backend = backend_for(x, *grid.tensors())
    kernel = None if backend is reference else per_tensor.kernel_for(x, grid, backend)
    if kernel is not None and (
        (compact and kernel.learns) or not (grid.scale.requires_grad and torch.is_grad_enabled())
    ):
        if seen is not None:
            check_seen(seen, x)
        return per_tensor.fake_quantize(kernel, x, grid, inplace, seen, codes)
    work = _Work(backend, grid, inplace, seen, codes)
    if torch.is_grad_enabled():
        scale, zero, shift = grid.scale, grid.zero_point, grid.shift
        if (
            scale.requires_grad
            or (zero is not None and zero.requires_grad)
            or (shift is not None and shift.requires_grad)
        ):
            return _apply_learned(x, scale, zero, shift, work)
        if x.requires_grad:
            return _apply_fixed(x, work)
    return work.run(x).values


class _Work(NamedTuple):
    """The arguments of one forward pass, other than its input."""

    backend: Any
    grid: Grid
    inplace: bool
    seen: Tensor | None
    codes: Codes | None

    def run(self, x: Tensor, mask: bool = False) -> Quantized:
        backend, grid, inplace, seen, codes = self
        coded = codes is not None and fits_a_byte(grid) and has_memory(x)
        result = backend.quantize(x, grid, inplace=inplace, mask=mask, codes=coded, seen=seen)
        if codes is not None and coded and result.codes.stride() == result.values.stride():
            codes.fill(result.codes, grid, x.dtype, backend)
        return result


class _Fixed(torch.autograd.Function):
    """Only x has a gradient, so backward needs one bit per element and not x itself."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, work: _Work) -> Tensor:
        backend, needs_mask = work.backend, work.grid.inside != "all" or work.grid.clip is not None
        y, mask, _ = work.run(x, needs_mask)
        if work.inplace:
            ctx.mark_dirty(x)
        ctx.backend = backend if needs_mask else None
        if needs_mask:
            ctx.walk = None if backend is reference else mask[1:]
            ctx.save_for_backward(mask if backend is reference else mask.bits)
        return y

    @staticmethod
    @counting
    def backward(ctx: Any, g: Tensor, counts: Any) -> tuple[Tensor | None, ...]:
        if ctx.backend is None:
            return g, None
        (mask,) = ctx.saved_tensors
        if ctx.walk is None:
            return reference.masked(g, mask), None
        mask = BitMask(mask, *ctx.walk)
        if torch.is_grad_enabled() or backend_for(g) is not ctx.backend:
            # For a second derivative, or a batch of gradients, the product has to be PyTorch's.
            ones = torch.ones(g.shape, dtype=g.dtype, device=g.device)
            return g * ctx.backend.masked(ones, mask), None
        if is_sole_holder(counts):
            return ctx.backend.masked(g, mask, overwrite=True), None
        return ctx.backend.masked(g, mask), None


class _Learned(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, zero: Tensor | None, shift: Tensor | None, work: _Work) -> Tensor:
        ctx.grid = work.grid._replace(scale=scale.detach(), zero_point=None, shift=None)
        if not work.inplace:
            ctx.save_for_backward(x, scale, zero, shift)
            return work.run(x).values
        ctx.mark_dirty(x)
        if not (has_memory(x) and owns_storage(x)):
            ctx.save_for_backward(x.clone(), scale, zero, shift)
            return work.run(x).values
        # Nothing else sees x's memory, so backward keeps that and x moves into the result's, without a copy.
        ctx.save_for_backward(x.data, scale, zero, shift)
        x.data = work._replace(inplace=False).run(x).values
        return x

    @staticmethod
    @counting
    def backward(ctx: Any, g: Tensor, counts: Any) -> tuple[Tensor | None, ...]:
        x, scale, zero, shift = ctx.saved_tensors
        grid = ctx.grid._replace(scale=scale, zero_point=zero, shift=shift)
        backend = reference if torch.is_grad_enabled() or is_traced() else backend_for(x, g, *grid.tensors())
        options = {"overwrite": True} if backend is not reference and is_sole_holder(counts) else {}
        dx, *sums = backend.gradients(g, x, grid, **options)
        results = (dx, *library.parameter_gradients(grid, *sums))
        return *(r if need else None for r, need in zip(results, ctx.needs_input_grad, strict=False)), None


_apply_fixed, _apply_learned = bare_apply(_Fixed), bare_apply(_Learned)


def gradients(g: Tensor, x: Tensor, grid: Grid) -> Gradients:
    """Run the backward kernel by itself."""
    with torch.no_grad():
        if is_traced():
            return Gradients(*torch.ops.qatkit.fake_quantize_backward(g, x, *library.flatten(grid)))
        return backend_for(x, g, *grid.tensors()).gradients(g, x, grid)


def min_max(x: Tensor, shape: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
    """Return the least and greatest finite value of each group, in ``shape``; (inf, -inf) where there is none."""
    if has_torch_function_unary(x):
        return handle_torch_function(min_max, (x,), x, shape)
    if is_traced():
        return torch.ops.qatkit.min_max(x.detach(), list(shape))
    return backend_for(x).min_max(x.detach(), shape)


def observe(x: Tensor, seen: Tensor) -> None:
    """Fold ``x`` into ``seen``: the least finite value, the greatest, and a count of the other values."""
    (reference if is_traced() else backend_for(x, seen)).observe(x.detach(), seen)


def divide(x: Tensor, number: float) -> Tensor:
    """Return ``x / number`` as the CPU computes it. A GPU would multiply by the reciprocal, which moves ties."""
    if x.is_cpu:
        return x / number
    if torch.compiler.is_compiling() and not is_exporting():  # The compiler would do so for any constant.
        return torch.ops.qatkit.divide(x, float(number))
    return reference.divide(x, number)


def checksum(x: Tensor) -> bytes | None:
    """Return bytes that change when ``x`` does; None where finding out would cost more than quantizing it again."""
    if is_traced() or not x.is_cpu or backend_for(x) is reference:
        return None
    from qatkit.kernels.cpu import checksum as fused

    return fused.checksum(x)
