"""The Triton kernels of a usual training step: activations with one scale, the rows of many weights, and the ranges.

Sizes and limits are arguments, so a model needs only a few variants. Statistics are gathered by atomic minima, maxima
and sums of whole numbers, none of which depends on their order.
"""

import triton
import triton.language as tl

from qatkit.kernels import grid, rows
from qatkit.kernels.gpu.arithmetic import clamp, evaluate, extremes, nearest_even, times

UNIT, BELOW, ABOVE = tl.constexpr(grid.RESIDUAL_UNIT), tl.constexpr(grid.BELOW), tl.constexpr(grid.ABOVE)
COLUMNS, MARGIN = tl.constexpr(rows.ANCHOR_COLUMNS), tl.constexpr(rows.ANCHOR_MARGIN)
FIELDS, SMALLEST, LARGEST = (
    tl.constexpr(rows.FIELDS),
    tl.constexpr(rows.SMALLEST_SCALE),
    tl.constexpr(rows.LARGEST_BOUND),
)


@triton.jit
def _tile(size: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return this program's elements and its bytes of the mask, each with which of them exist."""
    program = tl.program_id(0).to(tl.int64)
    offsets, places = program * BLOCK + tl.arange(0, BLOCK), program * (BLOCK // 8) + tl.arange(0, BLOCK // 8)
    return offsets, offsets < size, places, places * 8 < size


@triton.jit
def _limits(zeros: tl.tensor, qmin: tl.tensor, qmax: tl.tensor) -> tuple[tl.tensor, ...]:
    zero = tl.zeros((1,), tl.float32)
    if zeros is not None:
        zero += tl.load(zeros)
    return qmin - zero, qmax - zero


@triton.jit
def quantize(
    source: tl.tensor,
    target: tl.tensor,
    bits: tl.tensor,
    codes: tl.tensor,
    residuals: tl.tensor,
    seen: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    size: tl.tensor,
    numbers: tl.tuple,
    LEVELS: tl.constexpr,
    ROUNDING: tl.constexpr,
    INSIDE: tl.constexpr,
    CLIP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """x → y, and where there is a place for them the mask, the codes, the residuals and the statistics."""
    offsets, exists, places, wanted = _tile(size, BLOCK)
    qmin, qmax, floor, ceiling = numbers
    scale = tl.load(scales) + tl.zeros((1,), tl.float32)
    lo, hi = _limits(zeros, qmin, qmax)
    x = tl.load(source + offsets, mask=exists, other=0.0).to(tl.float32)
    fields = scale, lo, hi, scale, scale, scale, lo, hi
    c, v, q, inside, below, _above, passes = evaluate(x, fields, (floor, ceiling), True, LEVELS, ROUNDING, INSIDE, CLIP)
    tl.store(target + offsets, (q * scale).to(target.dtype.element_ty), mask=exists)
    if bits is not None:
        flags = tl.reshape(tl.where(passes, 1, 0), (BLOCK // 8, 8))
        tl.store(bits + places, tl.sum(flags << tl.arange(0, 8)[None, :], 1).to(tl.uint8), mask=wanted)
    if codes is not None:
        tl.store(codes + offsets, tl.where(q >= lo, q - lo, 0.0).to(tl.int32).to(tl.uint8), mask=exists)
    if residuals is not None:
        kept = tl.where(inside, nearest_even((q - v) * UNIT), tl.where(below, BELOW, ABOVE))
        tl.store(residuals + offsets, kept.to(tl.int32).to(tl.int16), mask=exists)
    if seen is not None:
        # The ends as a ReLU of x's type would give them. Atomics would order -0 wrongly.
        least, greatest, others = extremes(c.to(source.dtype.element_ty).to(tl.float32), exists, 0)
        tl.atomic_min(seen, tl.where(least == 0.0, 0.0, least), sem="relaxed")
        tl.atomic_max(seen + 1, tl.where(greatest == 0.0, 0.0, greatest), sem="relaxed")
        if others > 0:
            tl.atomic_add(seen + 2, others, sem="relaxed")


@triton.jit
def masked(
    incoming: tl.tensor,
    target: tl.tensor,
    bits: tl.tensor,
    residuals: tl.tensor,
    partial: tl.tensor,
    zeros: tl.tensor,
    size: tl.tensor,
    numbers: tl.tuple,
    BLOCK: tl.constexpr,
) -> None:
    """g and a bit mask → their product and, with residuals, each tile's part of the scale's gradient."""
    offsets, exists, places, wanted = _tile(size, BLOCK)
    packed = tl.load(bits + places, mask=wanted, other=0).to(tl.int32)
    flags = tl.reshape((packed[:, None] >> tl.arange(0, 8)[None, :]) & 1, (BLOCK,))
    g = tl.load(incoming + offsets, mask=exists, other=0.0).to(tl.float32)
    tl.store(target + offsets, times(g, flags != 0).to(target.dtype.element_ty), mask=exists)
    if residuals is not None:
        lo, hi = _limits(zeros, numbers[0], numbers[1])
        kept = tl.load(residuals + offsets, mask=exists, other=0).to(tl.float32)
        slopes = tl.where(kept == BELOW, lo, tl.where(kept == ABOVE, hi, kept * (1 / UNIT)))
        tl.store(partial + tl.program_id(0), tl.sum(g * slopes, 0))


@triton.jit
def dequantize(
    codes: tl.tensor,
    target: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    size: tl.tensor,
    numbers: tl.tuple,
    BLOCK: tl.constexpr,
) -> None:
    offsets, exists, _places, _wanted = _tile(size, BLOCK)
    lo, _hi = _limits(zeros, numbers[0], numbers[1])
    q = tl.load(codes + offsets, mask=exists, other=0).to(tl.float32) + lo
    tl.store(target + offsets, (q * tl.load(scales)).to(target.dtype.element_ty), mask=exists)


@triton.jit
def _row(table: tl.tensor) -> tuple[tl.tensor, ...]:
    at = table + tl.program_id(0).to(tl.int64) * FIELDS
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3).to(tl.float32), tl.load(at + 4).to(tl.float32)


@triton.jit
def quantize_rows(
    first: tl.tensor, flat: tl.tensor, table: tl.tensor, scales: tl.tensor, FITS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """One row of one weight → its place in ``flat``. If it ``FITS`` the scale to the row's extremes, it stores that."""
    source, target, length, qmin, qmax = _row(table)
    if FITS:
        peaks, start = tl.zeros((BLOCK,), tl.float32), length * 0
        distance = tl.load(table + tl.program_id(0).to(tl.int64) * FIELDS + 5)
        while start < length:
            columns = start + tl.arange(0, BLOCK)
            own = tl.load(first + source + columns, mask=columns < length, other=0.0).to(tl.float32)
            partners = columns + tl.abs(distance)
            is_first = (distance > 0) & (partners < length) & (columns // tl.maximum(distance, 1) % 2 == 0)
            leads = is_first | ((distance < 0) & (columns < length - 1))
            partners = tl.where(partners < length, partners, partners - length + 1)  # At the next position.
            other = tl.load(first + source + partners, mask=leads, other=0.0).to(tl.float32)
            sizes, sums = tl.abs(own), tl.abs(own + other)
            peaks = tl.maximum(peaks, tl.where(sizes < float("inf"), sizes, 0.0))
            peaks = tl.maximum(peaks, tl.where(sums < float("inf"), sums, 0.0))
            start += BLOCK
        scale = clamp(tl.div_rn(tl.max(peaks, 0), qmax), SMALLEST, tl.div_rn(qmax * 0.0 + LARGEST, qmax))
        tl.store(scales + tl.program_id(0), scale)
    else:
        scale = tl.load(scales + tl.program_id(0))
    done = length * 0
    while done < length:
        places = done + tl.arange(0, BLOCK)
        x = tl.load(first + source + places, mask=places < length, other=0.0).to(tl.float32)
        q = clamp(nearest_even(tl.div_rn(x, scale + tl.zeros_like(x))), qmin, qmax)
        tl.store(flat + target + places, (q * scale).to(flat.dtype.element_ty), mask=places < length)
        done += BLOCK


@triton.jit
def row_gradients(
    first: tl.tensor, flat: tl.tensor, table: tl.tensor, scales: tl.tensor, results: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """One row of one weight, and its gradient in ``flat`` → that masked in place, and its scale's."""
    source, target, length, qmin, qmax = _row(table)
    sums, done = tl.zeros((BLOCK,), tl.float32), length * 0
    scale = tl.load(scales + tl.program_id(0)) + sums
    while done < length:
        places = done + tl.arange(0, BLOCK)
        v = tl.div_rn(tl.load(first + source + places, mask=places < length, other=0.0).to(tl.float32), scale)
        g = tl.load(flat + target + places, mask=places < length, other=0.0).to(tl.float32)
        q = clamp(nearest_even(v), qmin, qmax)
        inside = q == nearest_even(v)
        tl.store(flat + target + places, times(g, inside).to(flat.dtype.element_ty), mask=places < length)
        sums += g * tl.where(inside, q - v, q)
        done += BLOCK
    tl.store(results + tl.program_id(0), tl.sum(sums, 0))


@triton.jit
def _toward(old: tl.tensor, new: tl.tensor, share: tl.tensor) -> tl.tensor:
    return tl.where(share < 0.5, old + share * (new - old), new - (new - old) * (1.0 - share))


@triton.jit
def _grown(side: tl.tensor, exists: tl.tensor, chosen: tl.tensor, found: tl.tensor, margin: tl.tensor) -> tl.tuple:
    reach = tl.div_rn(found, tl.load(side + 2, exists, 1.0) + margin)
    grown = (chosen + margin) * tl.minimum(tl.div_rn(found, tl.load(side + 4, exists, 1.0) + margin), reach * reach)
    return tl.minimum(found, tl.maximum(chosen, grown)), reach > 1.0


@triton.jit
def _shown(anchor: tl.tensor, exists: tl.tensor, bottom: tl.tensor, top: tl.tensor) -> tl.tuple:
    depth, height = tl.load(anchor, exists, 0.0), tl.load(anchor + 1, exists, 0.0)
    is_chosen = (depth + height) * MARGIN > 0.0
    margin = tl.where(is_chosen, (depth + height) * MARGIN, 1.0)
    below, is_deeper = _grown(anchor, exists, depth, -bottom, margin)
    above, is_higher = _grown(anchor + 1, exists, height, top, margin)
    has_changed = is_deeper | is_higher | (tl.maximum(-bottom, top) < tl.load(anchor + 6, exists, 0.0))
    below, above = tl.where(has_changed, below, depth), tl.where(has_changed, above, height)
    return tl.where(is_chosen, -below, bottom), tl.where(is_chosen, above, top)


@triton.jit(do_not_specialize=["count"])
def advance(
    seen: tl.tensor,
    own: tl.tensor,
    ends: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    counts: tl.tensor,
    weights: tl.tensor,
    anchors: tl.tensor,
    count: tl.tensor,
    numbers: tl.tuple,
    MOVES: tl.constexpr,
    SYMMETRIC: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Move ``count`` ranges one step on, as ``quantizers/bank.py`` does with operators."""
    least_share, start, qmin, qmax = numbers
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    exists, ones = i < count, tl.full((BLOCK,), 1.0, tl.float32)
    bottom, top, others = (
        tl.load(seen + 3 * i, exists, 0.0),
        tl.load(seen + 3 * i + 1, exists, 0.0),
        tl.load(seen + 3 * i + 2, exists, 0.0),
    )
    low, high, updates = (
        tl.load(ends + 2 * i, exists, 0.0),
        tl.load(ends + 2 * i + 1, exists, 0.0),
        tl.load(counts + 2 * i, exists, 0),
    )
    nonfinite = tl.load(counts + 2 * i + 1, exists, 0)
    has_data = bottom <= top
    begins, continues = has_data & (updates <= 0), has_data & (updates > 0)
    bottom, top = clamp(bottom, -LARGEST, 0.0), clamp(top, 0.0, LARGEST)
    if anchors is not None:
        below, above = _shown(anchors + COLUMNS * i, exists, bottom, top)
        bottom, top = tl.where(continues, below, bottom), tl.where(continues, above, top)
    if weights is not None:
        weight = tl.load(weights + i, exists, 1.0)
        if MOVES:
            weight = tl.where(continues, weight + 1.0, weight)
            share = tl.maximum(tl.div_rn(ones, weight), least_share)
            low, high = (
                tl.where(continues, _toward(low, bottom, share), low),
                tl.where(continues, _toward(high, top, share), high),
            )
        tl.store(weights + i, tl.where(begins, start, weight), exists)
    low, high = tl.where(begins, bottom, low), tl.where(begins, top, high)
    updates = tl.where(has_data, tl.maximum(updates, 0) + 1, updates)
    if SYMMETRIC:
        scale = clamp(tl.div_rn(tl.maximum(-low, high), qmax * ones), SMALLEST, tl.div_rn(ones * LARGEST, qmax * ones))
    else:
        scale = tl.maximum(tl.div_rn(high - low, (qmax - qmin) * ones), SMALLEST)
        tl.store(zeros + i, clamp(qmin - nearest_even(tl.div_rn(low, scale)), qmin, qmax).to(tl.int32), exists)
    tl.store(ends + 2 * i, low, exists)
    tl.store(ends + 2 * i + 1, high, exists)
    tl.store(scales + i, tl.where(updates < 0, 1.0, scale), exists)
    tl.store(counts + 2 * i, updates, exists)
    tl.store(counts + 2 * i + 1, nonfinite + others.to(tl.int64), exists)
    tl.store(own + 3 * i, ones * float("inf"), exists)
    tl.store(own + 3 * i + 1, ones * float("-inf"), exists)
    tl.store(own + 3 * i + 2, ones * 0.0, exists)
