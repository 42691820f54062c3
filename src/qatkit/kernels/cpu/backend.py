"""The reference's functions on the fused loops. Every size that a loop trusts is worked out and checked here."""

import functools
import math
import platform
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from llvmlite import binding
from torch import Tensor

from qatkit.kernels import reference
from qatkit.kernels.cpu import job, loops, ranges, row_loops
from qatkit.kernels.cpu.lanes import WIDTH
from qatkit.kernels.cpu.memory import empty_like
from qatkit.kernels.cpu.per_tensor import PerTensorLoops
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
from qatkit.kernels.rows import RowTable

DTYPES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
if platform.machine().lower() in ("x86_64", "amd64") and not binding.get_host_cpu_features().get("f16c"):
    del DTYPES[torch.float16]  # Without the instructions LLVM calls a library that Numba does not link.

_UNCACHED = 8 << 20


def _empty(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.float32, device="cpu")


def _tables(grid: Grid, layout: Layout) -> tuple[Tensor, Tensor | None, tuple[float, float, float, float]]:
    """Return the grid as the loops read it: a table in kernel order, the zero points, and four numbers."""
    clip = grid.clip or (-math.inf, math.inf)
    if grid.is_affine:
        zero = grid.zero_point
        if zero is not None and zero.shape != grid.scale.shape:
            zero = zero.expand_as(grid.scale) if zero.numel() > 1 else zero.reshape(()).expand_as(grid.scale)
        numbers = float(grid.qmin), float(grid.qmax), *clip
        return layout.arrange(grid.scale), None if zero is None else layout.arrange(zero), numbers
    fields = table_fields(grid)
    table = np.empty((len(fields), *layout.groups), np.float32)  # NumPy fills small arrays several times faster.
    for index, field in enumerate(fields):
        table[index] = reference.widen(field).numpy(force=True) if isinstance(field, Tensor) else field
    ordered = np.ascontiguousarray(table.transpose(0, *(axis + 1 for axis in layout.order)))
    return torch.from_numpy(ordered), None, (0.0, 0.0, *clip)


@functools.lru_cache(maxsize=4096)
def _mask_bytes(layout: Layout) -> int:
    return layout.rows * -(-layout.length // WIDTH) * (WIDTH // 8)


def _streams(y: Tensor, source: Tensor, layout: Layout) -> bool:
    """Whether to write ``y`` past the caches: it is too large to stay in them, and made of whole aligned vectors."""
    return y.nbytes >= _UNCACHED and y is not source and layout.length % WIDTH == 0 and y.data_ptr() % 64 == 0


def _partials(layout: Layout, cut: job.Tiling) -> Tensor:
    return _empty(3 * (layout.outer * cut.tiles * layout.length if layout.across else cut.items))


def _variant(x: Tensor, grid: Grid, layout: Layout) -> tuple[str, bool, bool, tuple[int, ...], bool]:
    """Return the constants that a loop over ``x`` on ``grid`` is compiled for."""
    rules = checked_rules(grid.levels, grid.rounding, grid.inside)
    return DTYPES[x.dtype], layout.across, grid.is_affine, rules, bool(grid.clip)


def quantize(
    x: Tensor, grid: Grid, *, inplace: bool = False, mask: bool = False, codes: bool = False, seen: Tensor | None = None
) -> Quantized:
    source, layout = dense(x, grid.scale.shape)
    if seen is not None and layout.channels > 1:
        observe(source if grid.clip is None else source.clamp(*grid.clip), seen)
        seen = None
    cut = job.tiling(layout)
    table, zero, numbers = _tables(grid, layout)
    y = source if inplace or source is not x else empty_like(source)
    bits = source.new_empty(_mask_bytes(layout), dtype=torch.uint8) if mask else None
    indices = torch.empty_like(source, dtype=torch.uint8) if codes else None
    partial = then = None
    if seen is not None:
        check_seen(seen, x)
        partial, then = _partials(layout, cut), loops.combine(True, True)
    loop = loops.quantize(*_variant(x, grid, layout), seen is not None, _streams(y, source, layout), loops.NOTHING)
    job.run(loop, cut, x.numel(), (source, None, y, bits, indices, table, zero, partial, seen), numbers, then)
    return finish_quantize(x, y, layout, bits, indices, inplace)


def dequantize(codes: Tensor, grid: Grid, dtype: torch.dtype) -> Tensor:
    codes, layout = dense_codes(codes, grid.scale.shape)
    table, zero, numbers = _tables(grid, layout)
    y = empty_like(codes, dtype, scratch=True)
    loop = loops.dequantize(DTYPES[dtype], layout.across, grid.is_affine)
    job.run(loop, job.tiling(layout), y.numel(), (None, None, y, None, codes, table, zero, None, None), numbers)
    return y


def masked(g: Tensor, mask: BitMask, *, overwrite: bool = False) -> Tensor:
    bits = mask.checked(_mask_bytes(mask.layout), g)
    source = with_strides(g, mask.shape, mask.strides)
    y = empty_like(g) if source is g and not overwrite else source
    spans = (None, source, y, bits, None, None, None, None, None)
    job.run(loops.masked(DTYPES[g.dtype], _streams(y, source, mask.layout)), job.tiling(mask.layout), g.numel(), spans)
    return y


def per_tensor_loops(layout: Layout, x: Tensor, grid: Grid) -> PerTensorLoops:
    streams = x.nbytes >= _UNCACHED and layout.length % WIDTH == 0
    return PerTensorLoops(_variant(x, grid, layout), job.tiling(layout), x, grid, _mask_bytes(layout), streams)


def advance(
    seen: Tensor, own: Tensor, kept: Sequence[Any], numbers: Any, moves: bool, symmetric: bool, anchors: Any = None
) -> bool:
    """``numbers`` are the least share of a new range, the first weight of an average, qmin and qmax."""
    spans = (seen, own, *kept, anchors, None)
    job.run(ranges.advance(moves, symmetric), job.Tiling(1), 1, spans, (*numbers[2:], *numbers[:2]))
    return True


def quantize_rows(rows: RowTable, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    first, count = rows.weights[0], len(rows.table)
    y, table = first.new_empty(rows.size), _empty(count) if scales is None else scales
    spans = (first, None, y, None, rows.table, table, None, None, None)
    job.run(row_loops.quantize(DTYPES[first.dtype], scales is None), job.Tiling(count), rows.size, spans)
    return y, table


def exact_codes(x: Tensor, scale: Tensor, low: float, high: float, offset: float) -> Tensor | None:
    """Return ``x / scale + offset`` as bytes, or None unless each ``x / scale`` is an integer from low to high.

    ``x`` is dense and in float32. With several scales it is contiguous, and each serves an equal stretch of it.
    """
    length = job.CHUNK if scale.numel() == 1 else x.numel() // scale.numel()
    codes, missed = torch.empty_like(x, dtype=torch.uint8), x.new_zeros(1)
    spans = (x, None, None, None, codes, scale.contiguous(), None, None, missed)
    cut = job.Tiling(-(-x.numel() // length), length)
    job.run(row_loops.exact_codes(), cut, x.numel(), spans, (low, high, offset, 0.0))
    return None if missed.item() else codes


def row_gradients(rows: RowTable, g: Tensor, scales: Tensor) -> Tensor:
    first, sums = rows.weights[0], torch.empty_like(scales)
    spans = (first, None, g, None, rows.table, scales, None, None, sums)
    job.run(row_loops.gradients(DTYPES[first.dtype]), job.Tiling(len(sums)), rows.size, spans)
    return sums


def gradients(g: Tensor, x: Tensor, grid: Grid, *, overwrite: bool = False) -> Gradients:
    x, layout = dense(x, grid.scale.shape)
    source = with_strides(g if g.dtype == x.dtype else g.to(x.dtype), x.shape, x.stride())
    cut = job.tiling(layout)
    table, zero, numbers = _tables(grid, layout)
    y = empty_like(x) if source is g and not overwrite else source
    sums = _empty(3 * layout.outer * layout.channels)
    loop = loops.gradients(*_variant(x, grid, layout), _streams(y, source, layout))
    spans = (x, source, y, None, None, table, zero, _partials(layout, cut), sums)
    job.run(loop, cut, x.numel(), spans, numbers, loops.combine(False, False))
    if layout.as_is and sums.numel() == 3 * grid.scale.numel():
        return Gradients(y, *sums.view(3, *grid.scale.shape).unbind())
    return Gradients(y, *(layout.restore(part).sum_to_size(grid.scale.shape) for part in sums.view(3, -1)))


def _statistics(x: Tensor, layout: Layout, results: Tensor, accumulate: bool) -> None:
    cut = job.tiling(layout)
    spans = (x, None, None, None, None, None, None, _partials(layout, cut), results)
    job.run(
        loops.statistics(DTYPES[x.dtype], layout.across), cut, x.numel(), spans, then=loops.combine(True, accumulate)
    )


def min_max(x: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    shape = tuple(shape)
    x, layout = dense(x, shape)
    groups = layout.outer * layout.channels
    if groups != math.prod(shape):
        return reference.min_max(x, shape)
    results = _empty(3 * groups)
    _statistics(x, layout, results, accumulate=False)
    return layout.restore(results[:groups]).reshape(shape), layout.restore(results[groups : 2 * groups]).reshape(shape)


def observe(x: Tensor, seen: Tensor) -> None:
    check_seen(seen, x)
    _statistics(*dense(x, ()), seen, accumulate=True)
