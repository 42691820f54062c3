"""The most common case, one scale for a whole dense tensor, with the kernel's set-up cached for each shape."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatkit.kernels import reference
from qatkit.kernels.dispatch import backend_for
from qatkit.kernels.grid import Codes, Grid, fits_a_byte
from qatkit.kernels.layout import checked_saved, find_layout, with_strides
from qatkit.kernels.ownership import counting, is_sole_holder
from qatkit.support.torch_internals import bare_apply

_MOST_KERNELS = 4096
_WORTH_RESIDUALS = 4096  # Elements. For fewer, a learned scale's backward keeps x itself.
_TINY = 1 << 14  # Up to so many elements, a backward in Python takes longer than all of the kernels.


class PerTensorKernel(NamedTuple):
    """The kernels for one shape, type and kind of grid.

    Attributes:
        loops: what the backend's ``per_tensor_loops`` returns.
        has_codes: whether the grid's codes fit a byte.
        learns: whether it can compute the gradient of a learned scale.
        needs_mask: whether some elements may pass no gradient.
        is_tiny: whether ``fake_quantize_tiny`` takes it.
    """

    loops: Any
    backend: Any
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    has_codes: bool
    learns: bool
    needs_mask: bool
    is_tiny: bool


_kernels: dict[tuple[Any, ...], PerTensorKernel | None] = {}


def kernel_for(x: Tensor, grid: Grid, backend: Any) -> PerTensorKernel | None:
    """Return the kernel for ``x``, or None if this is not the case. ``backend`` must take ``x`` and the grid."""
    if not grid.is_affine:
        return None
    scale, zero, qmin, qmax, rounding, inside, clip, _, _, _, _, levels = grid
    if scale.numel() != 1 or scale.dtype != torch.float32 or scale.dim() > x.dim():
        return None
    if zero is not None and (zero.numel() != 1 or zero.dtype != torch.float32 or zero.requires_grad):
        return None
    key = backend, x.shape, x.stride(), x.dtype, qmin, qmax, rounding, inside, clip, levels
    if (kernel := _kernels.get(key, key)) is key:
        if len(_kernels) >= _MOST_KERNELS:
            _kernels.clear()
        layout = None if inside == "bounds" else find_layout(x.shape, x.stride(), ())
        learns = (levels, inside) == ("int", "code") and x.numel() >= _WORTH_RESIDUALS
        loops = layout and backend.per_tensor_loops(layout, x, grid)
        kernel = _kernels[key] = layout and PerTensorKernel(
            loops,
            backend,
            *key[1:4],
            fits_a_byte(grid),
            learns,
            inside != "all" or clip is not None,
            x.numel() <= _TINY and x.dtype == torch.float32 and hasattr(loops, "quantize_with_flags"),
        )
    return kernel  # type: ignore[return-value]


def fake_quantize(
    kernel: PerTensorKernel, x: Tensor, grid: Grid, inplace: bool, seen: Tensor | None, codes: Codes | None
) -> Tensor:
    """Quantize with the clip that ``kernel`` was made for. A scale that needs a gradient needs one that ``learns``."""
    if torch.is_grad_enabled():
        if grid.scale.requires_grad:
            return _apply_learned(x, grid.scale, (kernel, grid, inplace, seen, codes))
        if x.requires_grad:
            return _apply_fixed(x, (kernel, grid, inplace, seen, codes))
    return _run(x, kernel, grid, inplace, seen, codes, False, False)[0]


def fake_quantize_tiny(kernel: PerTensorKernel, x: Tensor, grid: Grid, inplace: bool, seen: Tensor | None) -> Tensor:
    """Quantize on a fixed grid, with a backward that PyTorch runs by itself: the product with ones and zeros.

    Autograd saves the ones, and the kernel clears some afterwards. So no ``saved_tensors_hooks`` may copy them.
    """
    flags = torch.ones_like(x)
    y = x.mul_(flags) if inplace else x * flags
    kernel.loops.quantize_with_flags(y, grid, seen, flags)
    return y


def _run(
    x: Tensor,
    kernel: PerTensorKernel,
    grid: Grid,
    inplace: bool,
    seen: Tensor | None,
    codes: Codes | None,
    mask: bool,
    residuals: bool,
) -> Any:
    coded = codes is not None and kernel.has_codes
    result = kernel.loops.quantize(x, grid, inplace, seen, mask, coded, residuals)
    if inplace:
        torch.autograd.graph.increment_version(x)  # Autograd did not see the kernel's write.
    if codes is not None and coded:
        codes.fill(result[2], grid, kernel.dtype, kernel.loops)
    return result


def _is_plain(kernel: PerTensorKernel, g: Tensor) -> bool:
    """Whether a kernel can compute this gradient. A second derivative or a batch of gradients needs PyTorch's ops."""
    return not torch.is_grad_enabled() and g.dtype == kernel.dtype and backend_for(g) is kernel.backend


def _flags(kernel: PerTensorKernel, bits: Tensor) -> Tensor:
    ones = torch.empty_strided(kernel.shape, kernel.strides, dtype=kernel.dtype, device=bits.device).fill_(1)
    return kernel.loops.masked(ones, bits, True)


class _Fixed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, work: tuple[Any, ...]) -> Tensor:
        kernel, grid, inplace, seen, codes = work
        needs_mask = kernel.needs_mask
        y, bits, _, _ = _run(x, kernel, grid, inplace, seen, codes, needs_mask, False)
        if inplace:
            ctx.mark_dirty(x)
        ctx.kernel = kernel if needs_mask else None
        if needs_mask:
            ctx.save_for_backward(bits)
        return y

    @staticmethod
    @counting
    def backward(ctx: Any, g: Tensor, counts: Any) -> tuple[Tensor | None, ...]:
        if (kernel := ctx.kernel) is None:
            return g, None
        bits = checked_saved(g, ctx.saved_tensors[0], kernel.loops.mask_bytes, torch.uint8)
        if not _is_plain(kernel, g):
            return g * _flags(kernel, bits), None
        source = with_strides(g, kernel.shape, kernel.strides)
        return kernel.loops.masked(source, bits, source is not g or is_sole_holder(counts)), None


class _Learned(torch.autograd.Function):
    """For a learned scale. It saves a mask bit and a 16-bit rounding error for each element, in place of x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, work: tuple[Any, ...]) -> Tensor:
        kernel, grid, inplace, seen, codes = work
        y, bits, _, residuals = _run(x, kernel, grid, inplace, seen, codes, True, True)
        if inplace:
            ctx.mark_dirty(x)
        ctx.kernel, ctx.grid = kernel, grid._replace(scale=scale.detach())
        ctx.save_for_backward(bits, residuals)
        return y

    @staticmethod
    @counting
    def backward(ctx: Any, g: Tensor, counts: Any) -> tuple[Tensor | None, ...]:
        (bits, residuals), kernel, grid = ctx.saved_tensors, ctx.kernel, ctx.grid
        bits = checked_saved(g, bits, kernel.loops.mask_bytes, torch.uint8)
        residuals = checked_saved(g, residuals, kernel.shape.numel(), torch.int16)
        if _is_plain(kernel, g):
            source = with_strides(g, kernel.shape, kernel.strides)
            dx, total = kernel.loops.from_residuals(
                source, bits, residuals, grid, source is not g or is_sole_holder(counts)
            )
        else:
            slopes = reference.slopes(residuals, grid).as_strided(kernel.shape, kernel.strides)
            dx, total = g * _flags(kernel, bits), (g * slopes).sum()
        return dx, total.view(grid.scale.shape), None


_apply_fixed, _apply_learned = bare_apply(_Fixed), bare_apply(_Learned)
