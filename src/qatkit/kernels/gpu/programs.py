"""The Triton kernels. Each program takes one tile and writes only its own results, so none needs an atomic.

Triton compiles None and an integer argument of 1 as constants: those can be computed with, but have no methods.
"""

import triton
import triton.language as tl

from qatkit.kernels.gpu.arithmetic import evaluate, extremes, level, load_levels, times
from qatkit.kernels.gpu.tiles import locate, locate_bytes, locate_groups, store_partials


@triton.jit
def quantize(
    source: tl.tensor,
    target: tl.tensor,
    bits: tl.tensor,
    codes: tl.tensor,
    partial: tl.tensor,
    third: tl.tensor,
    table: tl.tensor,
    zeros: tl.tensor,
    groups: tl.tensor,
    repeats: tl.tensor,
    channels: tl.tensor,
    qmin: tl.tensor,
    qmax: tl.tensor,
    floor: tl.tensor,
    ceiling: tl.tensor,
    first: tl.tensor,
    height: tl.tensor,
    length: tl.tensor,
    bands: tl.tensor,
    chunks: tl.tensor,
    WALK: tl.constexpr,
    AFFINE: tl.constexpr,
    LEVELS: tl.constexpr,
    ROUNDING: tl.constexpr,
    INSIDE: tl.constexpr,
    CLIP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """x → y, and where there is a place for them the mask, the codes and the whole tile's statistics."""
    slab, band, chunk, offsets, exists = locate(first, height, length, bands, chunks, ROWS, COLUMNS)
    group, known = locate_groups(slab, band, chunk, height, repeats, channels, WALK, ROWS, COLUMNS)
    scale, lo, hi, shift, gain, step, low, high = load_levels(table, zeros, groups, qmin, qmax, group, known, AFFINE)
    x = tl.load(source + offsets, mask=exists, other=0.0).to(tl.float32)
    c, _v, q, _inside, _below, _above, passes = evaluate(
        x, scale, lo, hi, shift, gain, low, high, floor, ceiling, AFFINE, LEVELS, ROUNDING, INSIDE, CLIP
    )
    tl.store(target + offsets, level(q, step, shift, AFFINE).to(target.dtype.element_ty), mask=exists)
    if bits is not None:
        places, wanted = locate_bytes(slab, band, chunk, height, length, ROWS, COLUMNS)
        flags = tl.reshape(tl.where(passes, 1, 0), (ROWS, COLUMNS // 8, 8))
        tl.store(bits + places, tl.sum(flags << tl.arange(0, 8)[None, None, :], 2).to(tl.uint8), mask=wanted)
    if codes is not None:
        index = q - lo
        tl.store(codes + offsets, tl.where(index >= 0.0, index, 0.0).to(tl.int32).to(tl.uint8), mask=exists)
    if partial is not None:
        if CLIP:
            c = c.to(source.dtype.element_ty).to(tl.float32)  # The ends as a ReLU of x's type would give them.
        least, greatest, others = extremes(c, exists, 1)
        slot = partial + ((slab * bands + band) * chunks + chunk)
        tl.store(slot, tl.min(least, 0))
        tl.store(slot + third, tl.max(greatest, 0))
        tl.store(slot + third + third, tl.sum(others, 0))


@triton.jit
def dequantize(
    codes: tl.tensor,
    target: tl.tensor,
    table: tl.tensor,
    zeros: tl.tensor,
    groups: tl.tensor,
    repeats: tl.tensor,
    channels: tl.tensor,
    qmin: tl.tensor,
    qmax: tl.tensor,
    first: tl.tensor,
    height: tl.tensor,
    length: tl.tensor,
    bands: tl.tensor,
    chunks: tl.tensor,
    WALK: tl.constexpr,
    AFFINE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """codes → y."""
    slab, band, chunk, offsets, exists = locate(first, height, length, bands, chunks, ROWS, COLUMNS)
    group, known = locate_groups(slab, band, chunk, height, repeats, channels, WALK, ROWS, COLUMNS)
    _scale, lo, _hi, shift, _gain, step, _low, _high = load_levels(
        table, zeros, groups, qmin, qmax, group, known, AFFINE
    )
    q = tl.load(codes + offsets, mask=exists, other=0).to(tl.float32) + lo
    tl.store(target + offsets, level(q, step, shift, AFFINE).to(target.dtype.element_ty), mask=exists)


@triton.jit
def masked(
    incoming: tl.tensor,
    target: tl.tensor,
    bits: tl.tensor,
    first: tl.tensor,
    height: tl.tensor,
    length: tl.tensor,
    bands: tl.tensor,
    chunks: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """g and a bit mask → their product."""
    slab, band, chunk, offsets, exists = locate(first, height, length, bands, chunks, ROWS, COLUMNS)
    places, wanted = locate_bytes(slab, band, chunk, height, length, ROWS, COLUMNS)
    packed = tl.load(bits + places, mask=wanted, other=0).to(tl.int32)
    flags = tl.reshape((packed[:, :, None] >> tl.arange(0, 8)[None, None, :]) & 1, (ROWS, COLUMNS))
    g = tl.load(incoming + offsets, mask=exists, other=0.0).to(tl.float32)
    tl.store(target + offsets, times(g, flags != 0).to(target.dtype.element_ty), mask=exists)


@triton.jit
def gradients(
    source: tl.tensor,
    incoming: tl.tensor,
    target: tl.tensor,
    partial: tl.tensor,
    third: tl.tensor,
    table: tl.tensor,
    zeros: tl.tensor,
    groups: tl.tensor,
    repeats: tl.tensor,
    channels: tl.tensor,
    qmin: tl.tensor,
    qmax: tl.tensor,
    floor: tl.tensor,
    ceiling: tl.tensor,
    first: tl.tensor,
    height: tl.tensor,
    length: tl.tensor,
    bands: tl.tensor,
    chunks: tl.tensor,
    WALK: tl.constexpr,
    AFFINE: tl.constexpr,
    LEVELS: tl.constexpr,
    ROUNDING: tl.constexpr,
    INSIDE: tl.constexpr,
    CLIP: tl.constexpr,
    AXIS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """x and g → the gradient of x, and the three sums of each group in the tile."""
    slab, band, chunk, offsets, exists = locate(first, height, length, bands, chunks, ROWS, COLUMNS)
    group, known = locate_groups(slab, band, chunk, height, repeats, channels, WALK, ROWS, COLUMNS)
    scale, lo, hi, shift, gain, _step, low, high = load_levels(table, zeros, groups, qmin, qmax, group, known, AFFINE)
    x = tl.load(source + offsets, mask=exists, other=0.0).to(tl.float32)
    g = tl.load(incoming + offsets, mask=exists, other=0.0).to(tl.float32)
    _c, v, q, inside, below, above, passes = evaluate(
        x, scale, lo, hi, shift, gain, low, high, floor, ceiling, AFFINE, LEVELS, ROUNDING, INSIDE, CLIP
    )
    tl.store(target + offsets, times(g, passes).to(target.dtype.element_ty), mask=exists)
    residual = tl.sum(tl.where(exists, g * tl.where(inside, q - v, q), 0.0), AXIS)
    under = tl.sum(times(g, below), AXIS)
    over = tl.sum(times(g, above), AXIS)
    store_partials(
        partial, third, residual, under, over, slab, band, chunk, height, length, bands, chunks, AXIS, ROWS, COLUMNS
    )


@triton.jit
def statistics(
    source: tl.tensor,
    partial: tl.tensor,
    third: tl.tensor,
    first: tl.tensor,
    height: tl.tensor,
    length: tl.tensor,
    bands: tl.tensor,
    chunks: tl.tensor,
    AXIS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """x → the least and greatest finite value of each group in the tile, and its count of other values."""
    slab, band, chunk, offsets, exists = locate(first, height, length, bands, chunks, ROWS, COLUMNS)
    least, greatest, others = extremes(tl.load(source + offsets, mask=exists, other=0.0).to(tl.float32), exists, AXIS)
    store_partials(
        partial, third, least, greatest, others, slab, band, chunk, height, length, bands, chunks, AXIS, ROWS, COLUMNS
    )


@triton.jit(do_not_specialize=["third"])
def accumulate(partial: tl.tensor, seen: tl.tensor, third: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Fold the tiles' statistics into seen. One program."""
    least = tl.full((BLOCK,), float("inf"), tl.float32)
    greatest = tl.full((BLOCK,), float("-inf"), tl.float32)
    others = tl.zeros((BLOCK,), tl.int64)
    start = tl.program_id(0).to(tl.int64)
    while start < third:
        slot = start + tl.arange(0, BLOCK)
        exists = slot < third
        least = tl.minimum(least, tl.load(partial + slot, mask=exists, other=float("inf")))
        greatest = tl.maximum(greatest, tl.load(partial + slot + third, mask=exists, other=float("-inf")))
        others += tl.load(partial + slot + third + third, mask=exists, other=0.0).to(tl.int64)
        start += BLOCK
    tl.store(seen, tl.minimum(tl.load(seen), tl.min(least, 0)))
    tl.store(seen + 1, tl.maximum(tl.load(seen + 1), tl.max(greatest, 0)))
    tl.store(seen + 2, tl.load(seen + 2) + tl.sum(others, 0).to(tl.float32))
