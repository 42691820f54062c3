"""GPTQ's inner loop as a Triton kernel. A program rounds one tile of one item, in a wavefront.

Each of the tile's blocks of columns has a *slot*, which goes down the rows one step behind the slot on its left. A step
has three parts, with a barrier after each:

1. A thread for each column sums up what earlier errors ask of its weight.
2. A thread for each slot and candidate rounds the whole block, with the block's targets in its registers.
3. A thread for each column writes what the best candidate found.

The parts hand over through the program's ``room``. Every tensor is flat, with at most one element for each thread, so
that Triton has no layouts to convert.
"""

# Triton takes no annotations on the tuples that grow in its unrolled loops.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from qatkit.kernels.gpu.arithmetic import nearest_even, round_to

_UNROLL = tl.constexpr(16)  # So many terms of a sum are loaded before the first is needed.
_SMALLEST_HALF = tl.constexpr(2.0**-24)


@triton.jit
def _signed(size: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(x.to(tl.int32, bitcast=True) < 0, -size, size)


@triton.jit
def _as_half(x: tl.tensor, least: tl.constexpr, spacing: tl.tensor) -> tl.tensor:
    size = tl.minimum(tl.maximum(tl.abs(x), least), 32768.0 * (2.0 - spacing))
    power = (size.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    quantum = tl.maximum(power * spacing, _SMALLEST_HALF)
    return _signed(nearest_even(tl.div_rn(size, quantum)) * quantum, x)


@triton.jit
def _as_multiple(x: tl.tensor, unit: tl.tensor, least: tl.tensor, most: tl.tensor, ZERO: tl.constexpr) -> tl.tensor:
    count = tl.div_rn(x, unit)
    if not ZERO:
        count = _signed(tl.maximum(tl.abs(count), 1.0), count)
        least = tl.where(least == 0, 1.0, least)
    return tl.minimum(tl.maximum(nearest_even(count), least), most) * unit


@triton.jit
def _propose(
    targets: tl.tuple,
    tries: tl.tensor,
    count: tl.tensor,
    super_scales: tl.tensor,
    block: tl.tensor,
    live: tl.tensor,
    numbers: tl.tuple,
    SHIFTS: tl.constexpr,
    SIGNS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the scale and the shift of the candidate at ``tries``, for the matrix's ``block``."""
    _qmin, _qmax, least, most, spacing = numbers
    low = targets[0]
    high = low
    for j in tl.static_range(1, len(targets)):
        low = tl.minimum(low, targets[j])
        high = tl.maximum(high, targets[j])
    if SHIFTS:
        if super_scales is not None:
            low = tl.minimum(low, 0.0)
        scale = (high - low) * tl.load(tries)
        shift = low + (high - low) * tl.load(tries + count)
    else:
        scale = tl.where(-low > high, low, high) * tl.load(tries)
        shift = tl.zeros_like(scale)
    if super_scales is not None:
        scale = _as_multiple(scale, tl.load(super_scales + 2 * block, mask=live, other=1.0), least, most, False)
        if SHIFTS:
            shift = _as_multiple(shift, tl.load(super_scales + 2 * block + 1, mask=live, other=1.0), least, most, True)
    else:
        scale = _as_half(scale, _SMALLEST_HALF, spacing)
        if not SIGNS:
            scale = tl.abs(scale)
        if SHIFTS:
            shift = _as_half(shift, 0.0, spacing)
    return scale, shift


@triton.jit
def _nearest(
    target: tl.tensor,
    found: tl.tuple,
    pruned: tl.tensor,
    steps: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    numbers: tl.tuple,
    place: tl.tuple,
    WIDE: tl.constexpr,
    LEVELS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return a target's code and value, on the fixed grid or with the scale, its inverse and the shift ``found``."""
    row, at, live = place
    if pruned is not None:
        target = tl.where(tl.load(pruned + at, mask=live, other=0) != 0, 0.0, target)
    if steps is not None:
        step = tl.load(steps + (at if WIDE & 1 else row), mask=live, other=1.0)
        q = round_to(tl.div_rn(target, step), LEVELS, "even")
        q = tl.maximum(q, tl.load(lowest + (at if WIDE & 2 else row), mask=live, other=0.0))
        q = tl.minimum(q, tl.load(highest + (at if WIDE & 4 else row), mask=live, other=0.0))
        value = q * step
    else:
        scale, inverse, shift = found
        q = tl.minimum(tl.maximum(round_to((target - shift) * inverse, LEVELS, "even"), numbers[0]), numbers[1])
        value = tl.fma(q, scale, shift)
    return q, value


@triton.jit
def _products(
    a: tl.tensor, a_stride: tl.tensor, b: tl.tensor, b_stride: tl.tensor, count: tl.tensor, most: tl.tensor
) -> tl.tensor:
    """Return the sum of ``a[k * a_stride] * b[k * b_stride]`` over the first ``count`` k, which is ``most`` or less."""
    total = tl.zeros(count.shape, tl.float32)
    for first in range(0, most, _UNROLL):
        for k in tl.static_range(_UNROLL):
            exists = first + k < count
            total = tl.fma(tl.load(a, mask=exists, other=0.0), tl.load(b, mask=exists, other=0.0), total)
            a += a_stride
            b += b_stride
    return total


@triton.jit(do_not_specialize=["side", "in_group", "length", "count", "top", "left", "tiles", "height", "width"])
def round_tiles(
    weights: tl.tensor,
    own: tl.tensor,
    codes: tl.tensor,
    pruned: tl.tensor,
    steps: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    scales: tl.tensor,
    super_scales: tl.tensor,
    costs: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    tries: tl.tensor,
    room: tl.tensor,
    numbers: tl.tuple,
    side: tl.tensor,
    in_group: tl.tensor,
    length: tl.tensor,
    count: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    tiles: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    PADDED: tl.constexpr,
    STAGE: tl.constexpr,
    SLOTS: tl.constexpr,
    CANDIDATES: tl.constexpr,
    ROOM: tl.constexpr,
    WIDE: tl.constexpr,
    LEVELS: tl.constexpr,
    SHIFTS: tl.constexpr,
    SIGNS: tl.constexpr,
) -> None:
    """The tensors are those of a ``Work``, and the sizes from ``top`` on those of a ``Wave``.

    Args:
        numbers: the least and the greatest code, the same of a multiplier, and the spacing of a scale's mantissa.
        count: of the candidates. ``CANDIDATES`` and ``PADDED`` are that and ``BLOCK``, raised to a power of two.
        STAGE: after so many weights of a block, the registers of as many targets are given up.
        WIDE: a bit for each tensor of a fixed grid, set if it has a number for each weight and not only for each row.
    """
    LANES: tl.constexpr = SLOTS * CANDIDATES
    program = tl.program_id(0).to(tl.int64)
    tile, item = program % tiles, program // tiles
    left += (tile * width).to(tl.int32)
    width = tl.minimum(width, length - left)
    length = length.to(tl.int64)
    if outputs is not None:
        group, top = item // in_group, tl.maximum(top - (tile * height).to(tl.int32), 0)
        first, stride = (group * side + top) * in_group + item % in_group, in_group
        height = tl.minimum(height, side - top)
        outputs += (item * side + top) * side + top
    else:  # Every row is an item of its own, and a program takes a band of them.
        bands = tl.cdiv(in_group, height)
        group, top = item // bands, (item % bands * height).to(tl.int32)
        first, stride = group * in_group + top, 1
        height = tl.minimum(height, in_group - top)
    LAG: tl.constexpr = 0 if inputs is None else 1
    if inputs is not None:
        inputs += (group * length + left) * length + left
    costs += group * length + left
    room += program * ROOM
    tried = room + SLOTS * PADDED  # Each lane's scale, its shift, and the targets that it met.

    index, lane = tl.arange(0, SLOTS * PADDED), tl.arange(0, LANES)
    slot, within, start = index // PADDED, index % PADDED, lane // CANDIDATES * BLOCK
    column = slot * BLOCK + within
    for step in range(height + LAG * (tl.cdiv(width, BLOCK) - 1)):
        down = step - LAG * slot
        live = (within < BLOCK) & (column < width) & (down >= 0) & (down < height)
        row = first + down.to(tl.int64) * stride
        at = row * length + left + column
        weight = tl.load(weights + at, mask=live, other=0.0)
        earlier = tl.zeros_like(weight)
        others = tl.zeros_like(weight)
        if own is not None:
            earlier = tl.load(own + at, mask=live, other=0.0)
        if inputs is not None:
            before, most = tl.where(live, slot * BLOCK, 0), tl.minimum(step * BLOCK, width - 1) // BLOCK * BLOCK
            earlier += _products(weights + at - column, 1, inputs + column, length, before, most)
        if outputs is not None:
            above, most = own + first * length + left + column, tl.minimum(step, height - 1)
            others = _products(outputs + down, side, above, stride * length, tl.where(live, down, 0), most)
            others += tl.load(codes + at, mask=live, other=0.0)
        target = weight + earlier + others

        found = (weight, weight, weight)
        if inputs is not None or tries is not None:
            tl.store(room + index, target)
            tl.debug_barrier()
            its_down = step - LAG * (lane // CANDIDATES)
            runs = (start < width) & (its_down >= 0) & (its_down < height)
            its_row = first + its_down.to(tl.int64) * stride
            its_first, given = its_row * length + left + start, room + lane // CANDIDATES * PADDED
            targets = ()
            for k in tl.static_range(BLOCK):
                targets += (tl.load(given + k),)
            total = tl.zeros((LANES,), tl.float32)
            candidate = (total, total, total)
            if tries is not None:
                its_try = tries + tl.minimum(lane % CANDIDATES, count - 1)
                scale, shift = _propose(
                    targets, its_try, count, super_scales, its_first // BLOCK, runs, numbers, SHIFTS, SIGNS
                )
                candidate = (scale, tl.div_rn(total + 1.0, scale), shift)
                tl.store(tried + lane, scale)
                tl.store(tried + LANES + lane, shift)
            for stage in tl.static_range(0, BLOCK, STAGE):
                for j in range(stage, stage + STAGE):
                    exists = runs & (start + j < width)
                    wanted = tl.load(given + j) if inputs is None else targets[0]
                    place = (its_row, its_first + j, exists)
                    value = _nearest(wanted, candidate, pruned, steps, lowest, highest, numbers, place, WIDE, LEVELS)[1]
                    if tries is not None:
                        cost = tl.load(costs + start + j, mask=exists, other=0.0)
                        total = tl.fma((wanted - value) * (wanted - value), cost, total)
                    if inputs is not None:
                        tl.store(tried + (2 + j) * LANES + lane, wanted)
                        error = tl.load(weights + its_first + j, mask=exists, other=0.0) - value
                        # Registers have no addresses, so the targets move up by one and the next is always the first.
                        shares = inputs + (start + j) * (length + 1)
                        later = tl.where(exists, tl.minimum(BLOCK, width - start) - j, 0)
                        moved = ()
                        for k in tl.static_range(1, BLOCK - stage):
                            moved += (tl.fma(error, tl.load(shares + k, mask=k < later, other=0.0), targets[k]),)
                        targets = moved + (wanted,)  # noqa: RUF005  Triton has no starred expressions.
                if inputs is not None:
                    remaining = ()
                    for k in tl.static_range(BLOCK - stage - STAGE):
                        remaining += (targets[k],)
                    targets = remaining
            best = slot * CANDIDATES
            if tries is not None:
                totals = tl.reshape(tl.where(total < float("inf"), total, float("inf")), (SLOTS, CANDIDATES))
                winners = tl.broadcast_to(tl.argmin(totals, 1)[:, None], (SLOTS, PADDED))
                best += tl.reshape(winners, (SLOTS * PADDED,))
            tl.debug_barrier()
            if inputs is not None:
                met = tl.load(tried + (2 + within) * LANES + best, mask=live, other=0.0)
                earlier += met - target
                target = met
            if tries is not None:
                scale, shift = tl.load(tried + best), tl.load(tried + LANES + best)
                found = (scale, tl.div_rn(tl.zeros_like(scale) + 1.0, scale), shift)
                tl.store(scales + 2 * (at // BLOCK), scale, mask=live & (within == 0))
                tl.store(scales + 2 * (at // BLOCK) + 1, shift, mask=live & (within == 0))
        else:
            tl.debug_barrier()  # Where threads outnumber the columns, a twin may not have read yet.

        q, rounded = _nearest(target, found, pruned, steps, lowest, highest, numbers, (row, at, live), WIDE, LEVELS)
        tl.store(codes + at, q, mask=live)
        if own is not None:
            tl.store(weights + at, weight - rounded, mask=live)
            tl.store(own + at, earlier + (weight - rounded), mask=live)
        tl.debug_barrier()
