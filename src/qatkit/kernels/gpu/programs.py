"""The Triton kernels for any layout. Each program takes one tile and writes only its own results.

Triton compiles None and an integer argument of 1 as constants: those can be computed with, but have no methods.
``table``, ``zeros`` and ``numbers`` are the grid, as ``backend`` lays it out; ``ends`` is its clip.
"""

import triton
import triton.language as tl

from qatkit.kernels.gpu.arithmetic import evaluate, extremes, level, load_fields, times
from qatkit.kernels.gpu.tiles import locate, locate_bytes, store_partials

LO = tl.constexpr(1)  # The place of the least q among the fields.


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
    numbers: tl.tuple,
    ends: tl.tuple,
    cut: tl.tuple,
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
    tile, offsets, exists = locate(cut, ROWS, COLUMNS)
    fields = load_fields(table, zeros, numbers, cut, tile, WALK, AFFINE)
    x = tl.load(source + offsets, mask=exists, other=0.0).to(tl.float32)
    c, _v, q, _inside, _below, _above, passes = evaluate(x, fields, ends, AFFINE, LEVELS, ROUNDING, INSIDE, CLIP)
    tl.store(target + offsets, level(q, fields, AFFINE).to(target.dtype.element_ty), mask=exists)
    if bits is not None:
        places, wanted = locate_bytes(cut, tile, COLUMNS)
        flags = tl.reshape(tl.where(passes, 1, 0), (ROWS, COLUMNS // 8, 8))
        tl.store(bits + places, tl.sum(flags << tl.arange(0, 8)[None, None, :], 2).to(tl.uint8), mask=wanted)
    if codes is not None:
        index = q - fields[LO]
        tl.store(codes + offsets, tl.where(index >= 0.0, index, 0.0).to(tl.int32).to(tl.uint8), mask=exists)
    if partial is not None:
        if CLIP:
            c = c.to(source.dtype.element_ty).to(tl.float32)  # The ends as a ReLU of x's type would give them.
        least, greatest, others = extremes(c, exists, 1)
        slot = partial + (tl.program_id(0).to(tl.int64) + cut[0])
        tl.store(slot, tl.min(least, 0))
        tl.store(slot + third, tl.max(greatest, 0))
        tl.store(slot + third + third, tl.sum(others, 0))


@triton.jit
def dequantize(
    codes: tl.tensor,
    target: tl.tensor,
    table: tl.tensor,
    zeros: tl.tensor,
    numbers: tl.tuple,
    cut: tl.tuple,
    WALK: tl.constexpr,
    AFFINE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """codes → y."""
    tile, offsets, exists = locate(cut, ROWS, COLUMNS)
    fields = load_fields(table, zeros, numbers, cut, tile, WALK, AFFINE)
    q = tl.load(codes + offsets, mask=exists, other=0).to(tl.float32) + fields[LO]
    tl.store(target + offsets, level(q, fields, AFFINE).to(target.dtype.element_ty), mask=exists)


@triton.jit
def masked(
    incoming: tl.tensor,
    target: tl.tensor,
    bits: tl.tensor,
    cut: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """g and a bit mask → their product."""
    tile, offsets, exists = locate(cut, ROWS, COLUMNS)
    places, wanted = locate_bytes(cut, tile, COLUMNS)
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
    numbers: tl.tuple,
    ends: tl.tuple,
    cut: tl.tuple,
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
    tile, offsets, exists = locate(cut, ROWS, COLUMNS)
    fields = load_fields(table, zeros, numbers, cut, tile, WALK, AFFINE)
    x = tl.load(source + offsets, mask=exists, other=0.0).to(tl.float32)
    g = tl.load(incoming + offsets, mask=exists, other=0.0).to(tl.float32)
    _c, v, q, inside, below, above, passes = evaluate(x, fields, ends, AFFINE, LEVELS, ROUNDING, INSIDE, CLIP)
    tl.store(target + offsets, times(g, passes).to(target.dtype.element_ty), mask=exists)
    residual = tl.sum(tl.where(exists, g * tl.where(inside, q - v, q), 0.0), AXIS)
    sums = residual, tl.sum(times(g, below), AXIS), tl.sum(times(g, above), AXIS)
    store_partials(partial, third, sums, cut, tile, AXIS)


@triton.jit
def statistics(
    source: tl.tensor,
    partial: tl.tensor,
    third: tl.tensor,
    cut: tl.tuple,
    AXIS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """x → the least and greatest finite value of each group in the tile, and its count of other values."""
    tile, offsets, exists = locate(cut, ROWS, COLUMNS)
    x = tl.load(source + offsets, mask=exists, other=0.0).to(tl.float32)
    store_partials(partial, third, extremes(x, exists, AXIS), cut, tile, AXIS)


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
