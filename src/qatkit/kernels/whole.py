"""The commonest case, one scale for a whole dense tensor, with all that depends on no value worked out once."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatkit.kernels import reference
from qatkit.kernels.dispatch import backend_for
from qatkit.kernels.grid import Codes, Grid, fits_a_byte
from qatkit.kernels.layout import find_layout, with_strides
from qatkit.kernels.ownership import counting, is_sole_holder
from qatkit.support.torch_internals import bare_apply

_MOST_BOUND = 4096
_WORTH_RESIDUALS = 4096  # Elements. For fewer, a learned scale's backward keeps x itself.


class Bound(NamedTuple):
    """``loops`` is what a backend's ``whole_loops`` returns."""

    loops: Any
    backend: Any
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    has_codes: bool
    learns: bool
    needs_mask: bool


_bound: dict[tuple[Any, ...], Bound | None] = {}


def bind(x: Tensor, grid: Grid, backend: Any) -> Bound | None:
    """Return None for any other case. The caller has seen that ``backend`` takes ``x`` and the grid's tensors."""
    scale, zero, qmin, qmax, rounding, inside, clip, shift, gain, step, bounds, levels = grid
    if (
        shift is not None
        or gain is not None
        or step is not None
        or bounds is not None
        or type(qmin) is Tensor
        or type(qmax) is Tensor
    ):
        return None
    if scale.numel() != 1 or scale.dtype != torch.float32 or scale.dim() > x.dim():
        return None
    if zero is not None and (zero.numel() != 1 or zero.dtype != torch.float32 or zero.requires_grad):
        return None
    key = backend, x.shape, x.stride(), x.dtype, qmin, qmax, rounding, inside, clip, levels
    if (bound := _bound.get(key, key)) is key:
        if len(_bound) >= _MOST_BOUND:
            _bound.clear()
        layout = None if inside == "bounds" else find_layout(x.shape, x.stride(), ())
        learns = (levels, inside) == ("int", "code") and x.numel() >= _WORTH_RESIDUALS
        bound = _bound[key] = layout and Bound(
            backend.whole_loops(layout, x, grid),
            backend,
            *key[1:4],
            fits_a_byte(grid),
            learns,
            inside != "all" or clip is not None,
        )
    return bound  # type: ignore[return-value]


def fake_quantize(
    bound: Bound, x: Tensor, grid: Grid, inplace: bool, seen: Tensor | None, codes: Codes | None
) -> Tensor:
    """A scale that asks for a gradient needs a ``bound`` that ``learns``. The clip is the bound one."""
    if torch.is_grad_enabled():
        if grid.scale.requires_grad:
            return _apply_learned(x, grid.scale, (bound, grid, inplace, seen, codes))
        if x.requires_grad:
            return _apply_fixed(x, (bound, grid, inplace, seen, codes))
    return _run(x, bound, grid, inplace, seen, codes, False, False)[0]


def _run(
    x: Tensor,
    bound: Bound,
    grid: Grid,
    inplace: bool,
    seen: Tensor | None,
    codes: Codes | None,
    mask: bool,
    keeps: bool,
) -> Any:
    coded = codes is not None and bound.has_codes
    result = bound.loops.quantize(x, grid, inplace, seen, mask, coded, keeps)
    if inplace:
        torch.autograd.graph.increment_version(x)  # Autograd did not see the kernel's write.
    if codes is not None and coded:
        codes.fill(result[2], grid, bound.dtype, bound.loops)
    return result


def _checked(bound: Bound, g: Tensor, saved: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    if saved.dtype != dtype or saved.numel() != size or saved.device != g.device:
        raise ValueError("the gradient mask was changed between forward and backward")
    return saved.contiguous()


def _is_plain(bound: Bound, g: Tensor) -> bool:
    """For a second derivative, or a batch of gradients, the products have to be PyTorch's."""
    return not torch.is_grad_enabled() and g.dtype == bound.dtype and backend_for(g) is bound.backend


def _flags(bound: Bound, bits: Tensor) -> Tensor:
    ones = torch.empty_strided(bound.shape, bound.strides, dtype=bound.dtype, device=bits.device).fill_(1)
    return bound.loops.masked(ones, bits, True)


class _Fixed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, work: tuple[Any, ...]) -> Tensor:
        bound, grid, inplace, seen, codes = work
        needs_mask = bound.needs_mask
        y, bits, _, _ = _run(x, bound, grid, inplace, seen, codes, needs_mask, False)
        if inplace:
            ctx.mark_dirty(x)
        ctx.bound = bound if needs_mask else None
        if needs_mask:
            ctx.save_for_backward(bits)
        return y

    @staticmethod
    @counting
    def backward(ctx: Any, g: Tensor, counts: Any) -> tuple[Tensor | None, ...]:
        if (bound := ctx.bound) is None:
            return g, None
        bits = _checked(bound, g, ctx.saved_tensors[0], bound.loops.mask_bytes, torch.uint8)
        if not _is_plain(bound, g):
            return g * _flags(bound, bits), None
        source = with_strides(g, bound.shape, bound.strides)
        return bound.loops.masked(source, bits, source is not g or is_sole_holder(counts)), None


class _Learned(torch.autograd.Function):
    """It keeps 17 bits for each element in place of x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, work: tuple[Any, ...]) -> Tensor:
        bound, grid, inplace, seen, codes = work
        y, bits, _, residuals = _run(x, bound, grid, inplace, seen, codes, True, True)
        if inplace:
            ctx.mark_dirty(x)
        ctx.bound, ctx.grid = bound, grid._replace(scale=scale.detach())
        ctx.save_for_backward(bits, residuals)
        return y

    @staticmethod
    @counting
    def backward(ctx: Any, g: Tensor, counts: Any) -> tuple[Tensor | None, ...]:
        (bits, residuals), bound, grid = ctx.saved_tensors, ctx.bound, ctx.grid
        bits = _checked(bound, g, bits, bound.loops.mask_bytes, torch.uint8)
        residuals = _checked(bound, g, residuals, bound.shape.numel(), torch.int16)
        if _is_plain(bound, g):
            source = with_strides(g, bound.shape, bound.strides)
            dx, total = bound.loops.from_residuals(
                source, bits, residuals, grid, source is not g or is_sole_holder(counts)
            )
        else:
            dx, total = (
                g * _flags(bound, bits),
                (g * reference.slopes(residuals, grid).as_strided(bound.shape, bound.strides)).sum(),
            )
        return dx, total.view(grid.scale.shape), None


_apply_fixed, _apply_learned = bare_apply(_Fixed), bare_apply(_Learned)
