"""The kernels in plain PyTorch. They define what every other backend must compute, and run on any device."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qatkit.kernels.grid import (
    ABOVE,
    BELOW,
    FLOAT_LEVELS,
    IQ4_EDGES,
    IQ4_LEVELS,
    RESIDUAL_UNIT,
    Gradients,
    Grid,
    Levels,
    Quantized,
    Rounding,
    check_name,
)


def arithmetic_dtype(x: Tensor) -> torch.dtype:
    """Return the type that the arithmetic on ``x`` runs in: float32, or float64 for float64."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def widen(x: Tensor) -> Tensor:
    """Return ``x`` in its ``arithmetic_dtype``."""
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Undo ``widen``. Compiled by torch 2.11, a function that ends in a needless ``to`` gets gradients of zero."""
    return x if x.dtype == dtype else x.to(dtype)


def divide(x: Tensor, number: float) -> Tensor:
    """Divide by a tensor on the device of ``x``, of a type that holds ``number``."""
    wide = widen(x)
    quotient = wide / wide.new_full((), number)
    return narrow(quotient, x.dtype) if x.is_floating_point() else quotient


def _round_away(v: Tensor) -> Tensor:
    whole = torch.trunc(v)
    return torch.where((v - whole).abs() >= 0.5, whole + torch.sign(v), whole)


_TIES: dict[Rounding, Callable[[Tensor], Tensor]] = {
    "even": torch.round,
    "up": lambda v: torch.floor(v + 0.5),
    "away": _round_away,
}


def round_by(v: Tensor, rounding: Rounding) -> Tensor:
    """Round ``v`` to integers."""
    check_name("rounding", rounding)
    return _TIES[rounding](v)


def _round_float(v: Tensor, levels: Levels, rounding: Rounding) -> Tensor:
    # The logarithm may err right beside a power of two, where both spacings round to that power.
    low, high, share = FLOAT_LEVELS[levels].spacing
    quantum = v.abs().clamp(low, high).log2().floor().exp2() * share
    return round_by(v / quantum, rounding) * quantum


def _round_iq4(v: Tensor) -> Tensor:
    rounded = v
    for edge, level in zip(IQ4_EDGES, IQ4_LEVELS, strict=False):
        rounded = torch.where(v > edge, level, rounded)
    return torch.where(v > IQ4_EDGES[-1], v, rounded)


def round_to(v: Tensor, grid: Grid) -> Tensor:
    """Round ``v``, which is in units of the scale, to the grid's levels. It is not clamped."""
    check_name("levels", grid.levels)
    if grid.levels in FLOAT_LEVELS:
        return _round_float(v, grid.levels, grid.rounding)
    return _round_iq4(v) if grid.levels == "iq4" else round_by(v, grid.rounding)


class _Terms(NamedTuple):
    v: Tensor
    q: Tensor
    inside: Tensor
    below: Tensor
    above: Tensor
    passes: Tensor


def evaluate(x: Tensor, grid: Grid) -> _Terms:
    x = widen(x)
    c = x if grid.clip is None else x.clamp(*grid.clip)
    v = (c if grid.shift is None else c - grid.shift) / grid.scale
    if grid.gain is not None:
        v = v * grid.gain
    rounded = round_to(v, grid)
    lo, hi = code_limits(grid)
    q = torch.where(rounded < lo, lo, torch.where(rounded > hi, hi, rounded))
    if grid.inside == "all":
        inside = torch.ones_like(q, dtype=torch.bool)
        below = above = ~inside
    else:
        tested = {"code": rounded, "unrounded": v, "bounds": c}[grid.inside]
        low, high = grid.bounds if grid.inside == "bounds" and grid.bounds else (lo, hi)
        inside, below, above = (tested >= low) & (tested <= high), tested < low, tested > high
    passes = inside if grid.clip is None else inside & (x > grid.clip[0]) & (x < grid.clip[1])
    return _Terms(v, q, inside, below, above, passes)


def code_limits(grid: Grid) -> tuple[Tensor | float, Tensor | float]:
    """Return the least and greatest q: the codes with the zero point taken off."""
    if grid.zero_point is None:
        return grid.qmin, grid.qmax
    return grid.qmin - grid.zero_point, grid.qmax - grid.zero_point


def _values(q: Tensor, grid: Grid) -> Tensor:
    y = q * (grid.scale if grid.step is None else grid.step)
    return y if grid.shift is None else y + grid.shift


def quantize(
    x: Tensor, grid: Grid, *, inplace: bool = False, mask: bool = False, codes: bool = False, seen: Tensor | None = None
) -> Quantized:
    """Put ``x`` on ``grid``.

    Args:
        inplace: write the result into ``x``.
        mask: also return which elements pass a gradient, for ``masked``.
        codes: also return each level's index as one byte, for ``dequantize``. The grid has 256 levels at most.
        seen: statistics for ``observe`` to update in the same pass.
    """
    if seen is not None:
        observe(x if grid.clip is None else x.clamp(*grid.clip), seen)
    terms = evaluate(x, grid)
    y = _values(terms.q, grid).to(x.dtype)
    indices = (terms.q - code_limits(grid)[0]).nan_to_num(0.0).to(torch.uint8) if codes else None
    return Quantized(x.copy_(y) if inplace else y, terms.passes if mask else None, indices)


def dequantize(codes: Tensor, grid: Grid, dtype: torch.dtype) -> Tensor:
    """Return the values that ``quantize`` gave along with ``codes``."""
    return _values(codes.to(grid.scale.dtype) + code_limits(grid)[0], grid).to(dtype)


def masked(g: Tensor, mask: Tensor) -> Tensor:
    # A product, not a selection: an overflowed gradient must stay visible to GradScaler.
    return g * mask


def gradients(g: Tensor, x: Tensor, grid: Grid) -> Gradients:
    terms = evaluate(x, grid)
    wide = widen(g)
    # Rounding passes every derivative straight through, so its error is a constant to a second one.
    residual = torch.where(terms.inside, (terms.q - terms.v).detach(), terms.q)
    sums = ((wide * term).sum_to_size(grid.scale.shape) for term in (residual, terms.below, terms.above))
    return Gradients(masked(g, terms.passes), *sums)


def straight_through(x: Tensor, grid: Grid) -> Tensor:
    """Return the values of ``quantize``, from operators whose derivatives of any order and mode are ``gradients``."""

    def change(tensor: Tensor) -> Tensor:
        return (tensor - tensor.detach()).nan_to_num(0.0)  # Zero, with the tensor's derivatives.

    still = grid.map(Tensor.detach)
    terms = evaluate(x.detach(), still)
    residual = torch.where(terms.inside, terms.q - terms.v, terms.q).nan_to_num(0.0, 0.0, 0.0)
    y = _values(terms.q, still) + change(x) * terms.passes + change(grid.scale) * residual
    if grid.zero_point is not None:
        y = y - change(grid.zero_point) * grid.scale * ~terms.inside
    return (y if grid.shift is None else y + change(grid.shift) * ~terms.inside).to(x.dtype)


def slopes(residuals: Tensor, grid: Grid) -> Tensor:
    """Return each element's derivative by a grid's one scale, from the 16 bits that a fused kernel has kept."""
    low, high = code_limits(grid.map(lambda field: field.reshape(())))
    return torch.where(residuals == BELOW, low, torch.where(residuals == ABOVE, high, residuals / RESIDUAL_UNIT))


def min_max(x: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the least and greatest finite value of each group, or (inf, -inf) for a group that has none.

    ``shape`` broadcasts to ``x`` and is the shape of both results.
    """
    x = widen(x)
    if x.numel() == 0:
        return x.new_full(tuple(shape), math.inf), x.new_full(tuple(shape), -math.inf)
    padded = [1] * (x.dim() - len(shape)) + list(shape)
    axes = [axis + 1 for axis in range(x.dim()) if padded[axis] == 1]
    # The extra axis keeps the list from being empty, which PyTorch would read as "all axes".
    low = x.nan_to_num(math.inf, math.inf, math.inf)[None].amin([0, *axes])
    high = x.nan_to_num(-math.inf, -math.inf, -math.inf)[None].amax([0, *axes])
    return low.reshape(tuple(shape)), high.reshape(tuple(shape))


def observe(x: Tensor, seen: Tensor) -> None:
    """Fold ``x`` into ``seen``, which holds the least finite value, the greatest, and a count of the other values."""
    low, high = min_max(x, ())
    others = x.numel() - torch.isfinite(x).sum()
    seen.copy_(torch.stack([torch.minimum(seen[0], low), torch.maximum(seen[1], high), seen[2] + others]))
