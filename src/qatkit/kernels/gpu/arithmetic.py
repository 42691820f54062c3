"""The reference's arithmetic on a tile of float32, in operations that IEEE 754 defines to the bit."""

import triton
import triton.language as tl

from qatkit.kernels.gpu.tiles import locate_groups
from qatkit.kernels.grid import FLOAT_LEVELS, IQ4_EDGES, IQ4_LEVELS

_IQ4_EDGES, _IQ4_LEVELS = tl.constexpr(IQ4_EDGES), tl.constexpr(tuple(map(float, IQ4_LEVELS)))
_FLOAT_NAMES, _FLOAT_COUNT = tl.constexpr(tuple(FLOAT_LEVELS)), tl.constexpr(len(FLOAT_LEVELS))
_LOWS, _HIGHS, _SHARES = map(tl.constexpr, zip(*(levels.spacing for levels in FLOAT_LEVELS.values()), strict=True))


@triton.jit
def load_fields(
    table: tl.tensor,
    zeros: tl.tensor,
    numbers: tl.tuple,
    cut: tl.tuple,
    tile: tl.tuple,
    WALK: tl.constexpr,
    AFFINE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the tile's scale, lo, hi, shift, gain, step, low and high. The compiler drops the loads that go unused."""
    groups, repeats, channels, qmin, qmax = numbers
    group, exists = locate_groups(cut, tile, repeats, channels, WALK)
    at = table + group
    scale = tl.load(at, mask=exists, other=1.0)
    if AFFINE:
        shift = tl.zeros_like(scale)
        zero = shift
        if zeros is not None:
            zero = tl.load(zeros + group, mask=exists, other=0.0)
        lo = qmin - zero
        hi = qmax - zero
        gain = shift + 1.0
        step = scale
        low = lo
        high = hi
    else:
        stride = groups + tl.zeros_like(group)
        lo = tl.load(at + stride, mask=exists, other=0.0)
        hi = tl.load(at + 2 * stride, mask=exists, other=0.0)
        shift = tl.load(at + 3 * stride, mask=exists, other=0.0)
        gain = tl.load(at + 4 * stride, mask=exists, other=1.0)
        step = tl.load(at + 5 * stride, mask=exists, other=1.0)
        low = tl.load(at + 6 * stride, mask=exists, other=0.0)
        high = tl.load(at + 7 * stride, mask=exists, other=0.0)
    return scale, lo, hi, shift, gain, step, low, high


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    # Unlike minimum and maximum, selections keep NaN.
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def _with_sign(size: tl.tensor, v: tl.tensor) -> tl.tensor:
    sign = v.to(tl.uint32, bitcast=True) >> 31 << 31
    return (size.to(tl.uint32, bitcast=True) | sign).to(tl.float32, bitcast=True)


@triton.jit
def nearest_even(v: tl.tensor) -> tl.tensor:
    # From 2^23 on every float32 is whole, so the sum itself rounds.
    size = tl.abs(v)
    return _with_sign(tl.where(size < 8388608.0, (size + 8388608.0) - 8388608.0, size), v)


@triton.jit
def _round_by(v: tl.tensor, ROUNDING: tl.constexpr) -> tl.tensor:
    if ROUNDING == "even":
        rounded = nearest_even(v)
    elif ROUNDING == "up":
        rounded = tl.floor(v + 0.5)
    else:
        whole = tl.floor(tl.abs(v))
        rounded = _with_sign(tl.where(tl.abs(v) - whole >= 0.5, whole + 1.0, whole), v)
    return rounded


@triton.jit
def round_to(v: tl.tensor, LEVELS: tl.constexpr, ROUNDING: tl.constexpr) -> tl.tensor:
    if LEVELS == "int":
        rounded = _round_by(v, ROUNDING)
    elif LEVELS == "iq4":
        rounded = v
        for index in tl.static_range(16):
            rounded = tl.where(v > _IQ4_EDGES[index], _IQ4_LEVELS[index], rounded)
        rounded = tl.where(v > _IQ4_EDGES[16], v, rounded)
    else:
        rounded = v
        power = (v.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        for row in tl.static_range(_FLOAT_COUNT):
            if _FLOAT_NAMES[row] == LEVELS:
                quantum = tl.minimum(tl.maximum(power, _LOWS[row]), _HIGHS[row]) * _SHARES[row]
                rounded = _round_by(tl.div_rn(v, quantum), ROUNDING) * quantum
    return rounded


@triton.jit
def evaluate(
    x: tl.tensor,
    fields: tl.tuple,
    ends: tl.tuple,
    AFFINE: tl.constexpr,
    LEVELS: tl.constexpr,
    ROUNDING: tl.constexpr,
    INSIDE: tl.constexpr,
    CLIP: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return c, v, q, and which elements are inside, below, above and pass a gradient."""
    scale, lo, hi, shift, gain, _step, low, high = fields
    floor, ceiling = ends
    c = x
    if CLIP:
        c = clamp(x, floor, ceiling)
    scale = tl.broadcast_to(scale, x.shape)
    v = tl.div_rn(c, scale) if AFFINE else tl.div_rn(c - shift, scale) * gain  # Triton's "/" is an approximation.
    rounded = round_to(v, LEVELS, ROUNDING)
    if INSIDE == "all":
        inside = tl.full(x.shape, 1, tl.int1)
        below = tl.full(x.shape, 0, tl.int1)
        above = below
    else:
        if INSIDE == "code":
            tested = rounded
        elif INSIDE == "unrounded":
            tested = v
        else:
            tested = c
        inside = (tested >= low) & (tested <= high)
        below = tested < low
        above = tested > high
    passes = inside
    if CLIP:
        passes = inside & (x > floor) & (x < ceiling)
    return c, v, clamp(rounded, lo, hi), inside, below, above, passes


@triton.jit
def level(q: tl.tensor, fields: tl.tuple, AFFINE: tl.constexpr) -> tl.tensor:
    _scale, _lo, _hi, shift, _gain, step, _low, _high = fields
    return q * step if AFFINE else q * step + shift


@triton.jit
def times(g: tl.tensor, flags: tl.tensor) -> tl.tensor:
    # A product, not a selection: an overflowed gradient must stay visible to GradScaler.
    return g * tl.where(flags, 1.0, 0.0)


@triton.jit
def extremes(x: tl.tensor, exists: tl.tensor, AXIS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return the least and greatest finite value along ``AXIS``, and the count of other values."""
    finite = exists & (tl.abs(x) < float("inf"))
    least = tl.min(tl.where(finite, x, float("inf")), AXIS)
    greatest = tl.max(tl.where(finite, x, float("-inf")), AXIS)
    return least, greatest, tl.sum(tl.where(exists ^ finite, 1.0, 0.0), AXIS)
