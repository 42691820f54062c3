"""The reference's functions on the Triton kernels. Nothing here waits for the device or copies data to it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from qatkit.kernels import reference
from qatkit.kernels.gpu import fallback, programs, step
from qatkit.kernels.gpu.fallback import or_else
from qatkit.kernels.gpu.launch import Tiling, launch, over_tiles, tiling
from qatkit.kernels.grid import Gradients, Grid, Quantized, checked_rules
from qatkit.kernels.layout import (
    BitMask,
    Layout,
    check_seen,
    dense,
    dense_codes,
    finish_quantize,
    table_fields,
    with_strides,
)
from qatkit.support.errors import first_line

DTYPES = frozenset({torch.float32, torch.bfloat16, torch.float16})
per_tensor_loops, advance = step.PerTensorLoops, step.advance
quantize_rows, row_gradients = step.quantize_rows, step.row_gradients


def unsupported_reason(device: int) -> str | None:
    """Return why the kernels can't run on the GPU of this index, or None if they can."""
    if torch.version.hip:
        return "they are written for NVIDIA GPUs"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"cuda:{device} has a compute capability under 8.0"
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # Triton builds its driver module with the system's C compiler, which may be missing.
        return first_line(error)
    return None


def _per_group(field: Tensor | float, layout: Layout, like: Tensor) -> Tensor:
    if not isinstance(field, Tensor):
        return like.new_full((layout.outer * layout.channels,), field, dtype=torch.float32)
    return layout.arrange(field.reshape(()) if field.dim() > len(layout.groups) and field.numel() == 1 else field)


def _tables(grid: Grid, layout: Layout, x: Tensor) -> tuple[Any, ...]:
    """Return the grid as the kernels take it: a table in kernel order, the zero points, and 3 sizes with 2 limits."""
    sizes = (layout.outer * layout.channels, layout.repeats, layout.channels)
    if grid.is_affine:
        zeros = None if grid.zero_point is None else _per_group(grid.zero_point, layout, x)
        return layout.arrange(grid.scale), zeros, (*sizes, float(grid.qmin), float(grid.qmax))
    fields = table_fields(grid)
    return torch.cat([_per_group(field, layout, x).view(-1) for field in fields]), None, (*sizes, 0.0, 0.0)


def _ends(grid: Grid) -> tuple[float, float]:
    return (float(grid.clip[0]), float(grid.clip[1])) if grid.clip else (0.0, 0.0)


def _rules(grid: Grid, cut: Tiling) -> dict[str, Any]:
    checked_rules(grid.levels, grid.rounding, grid.inside)
    return {
        "WALK": cut.walk,
        "AFFINE": grid.is_affine,
        "LEVELS": grid.levels,
        "ROUNDING": grid.rounding,
        "INSIDE": grid.inside,
        "CLIP": bool(grid.clip),
    }


@or_else(fallback.accumulate)
def _accumulate(partial: Tensor, seen: Tensor) -> None:
    launch(programs.accumulate, 1, partial, seen, partial.numel() // 3, BLOCK=2048, num_warps=8)


@or_else(fallback.quantize)
def quantize(
    x: Tensor, grid: Grid, *, inplace: bool = False, mask: bool = False, codes: bool = False, seen: Tensor | None = None
) -> Quantized:
    source, layout = dense(x, grid.scale.shape)
    cut = tiling(layout)
    y = source if inplace or source is not x else torch.empty_like(source)
    bits = x.new_empty(cut.mask_bytes, dtype=torch.uint8) if mask else None
    indices = torch.empty_like(source, dtype=torch.uint8) if codes else None
    partial, third = None, 0
    if seen is not None:
        check_seen(seen, x)
        partial, third = x.new_empty(3 * cut.programs, dtype=torch.float32), cut.programs
    spans = (source, y, bits, indices, partial, third)
    over_tiles(programs.quantize, cut, *spans, *_tables(grid, layout, x), _ends(grid), **_rules(grid, cut))
    if partial is not None and seen is not None:
        _accumulate(partial, seen)
    return finish_quantize(x, y, layout, bits, indices, inplace)


@or_else(reference.dequantize)
def dequantize(codes: Tensor, grid: Grid, dtype: torch.dtype) -> Tensor:
    codes, layout = dense_codes(codes, grid.scale.shape)
    cut, y = tiling(layout), torch.empty_like(codes, dtype=dtype)
    over_tiles(programs.dequantize, cut, codes, y, *_tables(grid, layout, y), WALK=cut.walk, AFFINE=grid.is_affine)
    return y


@or_else(fallback.masked)
def masked(g: Tensor, mask: BitMask) -> Tensor:
    cut = tiling(mask.layout)
    bits = mask.checked(cut.mask_bytes, g)
    source = with_strides(g, mask.shape, mask.strides)
    y = torch.empty_like(g) if source is g else source
    over_tiles(programs.masked, cut, source, y, bits)
    return y


def _partials(x: Tensor, cut: Tiling) -> tuple[Tensor, int]:
    return x.new_empty((3, *cut.partials), dtype=torch.float32), math.prod(cut.partials)


@or_else(reference.gradients)
def gradients(g: Tensor, x: Tensor, grid: Grid) -> Gradients:
    x, layout = dense(x, grid.scale.shape)
    source = with_strides(g if g.dtype == x.dtype else g.to(x.dtype), x.shape, x.stride())
    cut = tiling(layout)
    y = torch.empty_like(x) if source is g else source
    partial, third = _partials(x, cut)
    args = (x, source, y, partial, third, *_tables(grid, layout, x), _ends(grid))
    over_tiles(programs.gradients, cut, *args, **_rules(grid, cut), AXIS=int(not layout.across))
    sums = partial if third == layout.outer * layout.channels else partial.sum((2, 4))
    return Gradients(y, *(layout.restore(part).sum_to_size(grid.scale.shape) for part in sums.view(3, -1)))


def _statistics(x: Tensor, layout: Layout) -> Tensor:
    cut = tiling(layout)
    partial, third = _partials(x, cut)
    over_tiles(programs.statistics, cut, x, partial, third, AXIS=int(not layout.across))
    return partial


@or_else(reference.min_max)
def min_max(x: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    shape = tuple(shape)
    x, layout = dense(x, shape)
    groups = layout.outer * layout.channels
    if groups != math.prod(shape):
        return reference.min_max(x, shape)
    low, high, _ = _statistics(x, layout)
    if low.numel() != groups:
        low, high = low.amin((1, 3)), high.amax((1, 3))
    return layout.restore(low).reshape(shape), layout.restore(high).reshape(shape)


@or_else(reference.observe)
def observe(x: Tensor, seen: Tensor) -> None:
    check_seen(seen, x)
    _accumulate(_statistics(*dense(x, ())), seen)
