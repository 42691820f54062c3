"""The fused loops. Each is a C function that threads call with the address of one shared job.

A job is cut into items of a fixed size, and each item writes its own partial results. Sums therefore do not depend on
the number of threads. The loops check no bounds: ``backend`` derives every size from the tensors themselves.
"""

import functools
from typing import Any, NamedTuple

import numba
import numpy as np

from qatkit.kernels.cpu.compiling import OPTIONS, compile_loop
from qatkit.kernels.cpu.job import CHUNK, JOB
from qatkit.kernels.cpu.lanes import (
    WIDTH,
    WORD,
    copysign,
    first,
    floor,
    greater,
    greatest,
    is_nan,
    leading_power,
    least,
    lesser,
    load,
    load_integers,
    next_ticket,
    pack,
    record,
    rint,
    splat,
    store,
    store_exact,
    store_integers,
    stream,
    total,
    trunc,
    unpack,
    view,
    where,
)
from qatkit.kernels.grid import ABOVE, BELOW, FLOAT_LEVELS, IQ4_EDGES, IQ4_LEVELS, RESIDUAL_UNIT

# The choices of a grid's levels, rounding and inside, as ``checked_rules`` numbers them.
INT, IQ4, FIRST_FLOAT = range(3)
EVEN, UP, AWAY = range(3)
CODE, UNROUNDED, BOUNDS, ALL = range(4)
NOTHING, RESIDUALS, FLAGS = range(3)  # What ``quantize`` keeps.
_IQ4_EDGES, _IQ4_LEVELS = np.array(IQ4_EDGES, np.float32), np.array(IQ4_LEVELS, np.float32)
_SPACINGS = np.array([levels.spacing for levels in FLOAT_LEVELS.values()], np.float32)
STORAGE = {"float32": np.float32, "bfloat16": np.uint16, "float16": np.int16}
inline: Any = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)


class Fields(NamedTuple):
    """The fields of a ``Grid`` for a vector of elements, in the order of the table that ``backend`` stacks."""

    scale: Any
    lo: Any
    hi: Any
    shift: Any
    gain: Any
    step: Any
    low: Any
    high: Any


@inline
def _locate(job: Any, item: int, across: bool) -> tuple[int, int, int, int, int, int]:
    """Return an item's rows, its columns, its first group and the place of its partial results."""
    slab = item // job.chunks
    start = (item - slab * job.chunks) * CHUNK
    stop = min(start + CHUNK, job.length)
    if across:
        outer = slab // job.tiles
        top = outer * job.repeats + (slab - outer * job.tiles) * job.tile
        return top, min(top + job.tile, (outer + 1) * job.repeats), start, stop, outer * job.length, slab * job.length
    group = slab if job.repeats == 1 else slab // (job.repeats * job.channels) * job.channels + slab % job.channels
    return slab, slab + 1, start, stop, group, item


@inline
def _parameter(table: Any, index: int, count: int, across: bool) -> Any:
    return load(table, index, count) if across else splat(table[index])


@inline
def _tables(job: Any) -> Any:
    """Read the grid's place once: for all LLVM knows, each store in a loop could change the job."""
    return view(job.table, job.table_size, np.float32), view(job.zero, job.zero_size, np.float32), job.qmin, job.qmax


@inline
def _fields(tables: Any, group: int, count: int, across: bool, affine: bool) -> Fields:
    table, zeros, qmin, qmax = tables
    scale = _parameter(table, group, count, across)
    if affine:
        lo, hi = splat(qmin), splat(qmax)
        if zeros.size:
            zero = _parameter(zeros, group, count, across)
            lo, hi = lo - zero, hi - zero
        return Fields(scale, lo, hi, scale, scale, scale, lo, hi)
    groups = table.size >> 3
    return Fields(
        scale,
        _parameter(table, group + groups, count, across),
        _parameter(table, group + 2 * groups, count, across),
        _parameter(table, group + 3 * groups, count, across),
        _parameter(table, group + 4 * groups, count, across),
        _parameter(table, group + 5 * groups, count, across),
        _parameter(table, group + 6 * groups, count, across),
        _parameter(table, group + 7 * groups, count, across),
    )


@inline
def _write(y: Any, start: int, count: int, values: Any, streams: bool) -> None:
    if streams:
        stream(y, start, values)
    else:
        store(y, start, count, values)


@inline
def _write_gradient(y: Any, start: int, count: int, g: Any, passes: Any, streams: bool) -> None:
    """Write g or zero. A product, so that an overflowed gradient stays visible."""
    kept = g * where(passes, splat(1.0), splat(0.0))
    if streams:
        stream(y, start, kept)
    else:
        store_exact(y, start, count, kept)


@inline
def _round_by(v: Any, rounding: int) -> Any:
    if rounding == EVEN:
        return rint(v)
    if rounding == UP:
        return floor(v + splat(0.5))
    # The float just under one half: adding 0.5 itself would carry 0.49999997 up to 1.
    return trunc(v + copysign(splat(0.49999997), v))


@inline
def round_to(v: Any, levels: int, rounding: int) -> Any:
    if levels >= FIRST_FLOAT:
        row = levels - FIRST_FLOAT
        power = lesser(greater(leading_power(v), splat(_SPACINGS[row, 0])), splat(_SPACINGS[row, 1]))
        quantum = power * splat(_SPACINGS[row, 2])
        return _round_by(v / quantum, rounding) * quantum
    if levels == IQ4:
        rounded = v
        for index in range(len(_IQ4_LEVELS)):
            rounded = where(v > splat(_IQ4_EDGES[index]), splat(_IQ4_LEVELS[index]), rounded)
        return where(v > splat(_IQ4_EDGES[-1]), v, rounded)
    return _round_by(v, rounding)


@inline
def _evaluate(x: Any, at: Fields, ends: Any, affine: bool, rules: Any, clip: bool) -> Any:
    """Return c, v, q, the value that the gradient rule tests, and which elements are inside and pass a gradient."""
    levels, rounding, rule = rules
    c = lesser(ends[1], greater(ends[0], x)) if clip else x
    v = c / at.scale if affine else (c - at.shift) / at.scale * at.gain
    rounded = round_to(v, levels, rounding)
    q = lesser(at.hi, greater(at.lo, rounded))
    tested = rounded if rule == CODE else v if rule == UNROUNDED else c
    inside = first(WIDTH) if rule == ALL else q == rounded if rule == CODE else (tested >= at.low) & (tested <= at.high)
    passes = inside & (x > ends[0]) & (x < ends[1]) if clip else inside
    return c, v, q, tested, inside, passes


@inline
def _values(q: Any, at: Fields, affine: bool) -> Any:
    return q * at.scale if affine else q * at.step + at.shift


@inline
def fold(x: Any, count: int, low: Any, high: Any, others: Any) -> Any:
    """Fold the finite lanes into a running minimum and maximum, and count the others."""
    finite = x + (x - x)  # NaN for infinities too
    others = others + where(is_nan(finite), splat(1.0), splat(0.0))
    if count != WIDTH:
        finite = where(first(count), finite, splat(np.nan))
    return lesser(finite, low), greater(finite, high), others


@inline
def claim_share(address: Any, job: Any) -> tuple[int, int]:
    """Claim the next share of the items. It is empty once all are taken."""
    ticket = min(next_ticket(address), job.shares)
    return job.items * ticket // job.shares, min(job.items * (ticket + 1) // job.shares, job.items)


@functools.cache
def quantize(
    dtype: str,
    across: bool,
    affine: bool,
    rules: tuple[int, ...],
    clip: bool,
    observes: bool,
    streams: bool,
    keeps: int,
) -> Any:
    """x → y, with the mask and the codes where the job has room for them, and each item's statistics.

    What it ``keeps`` goes into g: the residuals, or the mask as float32 ones and zeros.
    """
    storage = STORAGE[dtype]

    def loop(address: Any) -> None:
        job = record(address, JOB)
        x, y = view(job.x, job.x_size, storage), view(job.y, job.y_size, storage)
        mask, residuals = view(job.mask, job.mask_size, WORD), view(job.g, job.g_size, np.int16)
        codes, partial = view(job.codes, job.codes_size, np.uint8), view(job.partial, job.partial_size, np.float32)
        flags = view(job.g, job.g_size, np.float32)
        ends, length, items = (splat(job.floor), splat(job.ceiling)), job.length, job.items
        words = (length + WIDTH - 1) // WIDTH
        tables = _tables(job)
        begin, end = claim_share(address, job)
        while begin < end:
            for item in range(begin, end):
                top, bottom, start, stop, group, _slot = _locate(job, item, across)
                fixed = _fields(tables, group, 1, False, affine)
                low, high, others = splat(np.inf), splat(-np.inf), splat(0.0)
                for row in range(top, bottom):
                    base, word = row * length, row * words + start // WIDTH

                    def vector(i: int, n: int, word: int, low: Any, high: Any, others: Any) -> Any:
                        at = _fields(tables, group + i, n, True, affine) if across else fixed  # noqa: B023
                        i += base  # noqa: B023
                        c, v, q, _t, inside, passes = _evaluate(load(x, i, n), at, ends, affine, rules, clip)
                        _write(y, i, n, _values(q, at, affine), streams)
                        if mask.size:
                            mask[np.uint64(word)] = pack(passes)
                        if codes.size:
                            store(codes, i, n, q - at.lo)
                        if keeps == FLAGS:
                            store(flags, i, n, where(passes, splat(1.0), splat(0.0)))
                        if keeps == RESIDUALS:
                            outside = where(v < q, splat(BELOW), splat(ABOVE))
                            store_integers(
                                residuals, i, n, where(inside, rint((q - v) * splat(RESIDUAL_UNIT)), outside)
                            )
                        return fold(c, n, low, high, others) if observes else (low, high, others)

                    i = start
                    while i + WIDTH <= stop:
                        low, high, others = vector(i, WIDTH, word, low, high, others)
                        i, word = i + WIDTH, word + 1
                    if i < stop:
                        low, high, others = vector(i, stop - i, word, low, high, others)
                if observes:
                    partial[item], partial[items + item] = least(low), greatest(high)
                    partial[2 * items + item] = total(others)
            begin, end = claim_share(address, job)

    return compile_loop(loop)


@functools.cache
def gradients(dtype: str, across: bool, affine: bool, rules: tuple[int, ...], clip: bool, streams: bool) -> Any:
    """x and g → the gradient of x in y, and each item's three sums."""
    storage = STORAGE[dtype]

    def loop(address: Any) -> None:
        job = record(address, JOB)
        x, y = view(job.x, job.x_size, storage), view(job.y, job.y_size, storage)
        incoming, partial = view(job.g, job.g_size, storage), view(job.partial, job.partial_size, np.float32)
        ends, length, third = (splat(job.floor), splat(job.ceiling)), job.length, partial.size // 3
        zero, one = splat(0.0), splat(1.0)
        tables = _tables(job)
        begin, end = claim_share(address, job)
        while begin < end:
            for item in range(begin, end):
                top, bottom, start, stop, group, slot = _locate(job, item, across)
                fixed = _fields(tables, group, 1, False, affine)
                sums = (zero, zero, zero)
                for row in range(top, bottom):

                    def vector(i: int, n: int, sums: Any) -> Any:
                        at = _fields(tables, group + i, n, True, affine) if across else fixed  # noqa: B023
                        here, j = row * length + i, slot + i  # noqa: B023
                        if across:
                            sums = (zero, zero, zero)
                            if row != top:  # noqa: B023
                                sums = load(partial, j, n), load(partial, third + j, n), load(partial, 2 * third + j, n)
                        g = load(incoming, here, n)
                        terms = _evaluate(load(x, here, n), at, ends, affine, rules, clip)
                        _c, v, q, tested, within, passes = terms
                        _write_gradient(y, here, n, g, passes, streams)
                        residual, below, above = sums
                        residual = residual + where(first(n), g * where(within, q - v, q), zero)
                        if rules[2] != ALL:
                            below = below + g * where(tested < at.low, one, zero)
                            above = above + g * where(tested > at.high, one, zero)
                        if across:
                            store(partial, j, n, residual)
                            store(partial, third + j, n, below)
                            store(partial, 2 * third + j, n, above)
                        return residual, below, above

                    i = start
                    while i + WIDTH <= stop:
                        sums = vector(i, WIDTH, sums)
                        i += WIDTH
                    if i < stop:
                        sums = vector(i, stop - i, sums)
                if not across:
                    partial[slot], partial[third + slot] = total(sums[0]), total(sums[1])
                    partial[2 * third + slot] = total(sums[2])
            begin, end = claim_share(address, job)

    return compile_loop(loop)


@functools.cache
def statistics(dtype: str, across: bool) -> Any:
    """x → each item's least and greatest finite value, and its count of other values."""
    storage = STORAGE[dtype]

    def loop(address: Any) -> None:
        job = record(address, JOB)
        x, partial = view(job.x, job.x_size, storage), view(job.partial, job.partial_size, np.float32)
        length, third, empty = job.length, partial.size // 3, (splat(np.inf), splat(-np.inf), splat(0.0))
        begin, end = claim_share(address, job)
        while begin < end:
            for item in range(begin, end):
                top, bottom, start, stop, _group, slot = _locate(job, item, across)
                low, high, others = empty
                for row in range(top, bottom):
                    for i in range(start, stop, WIDTH):
                        n, j = min(stop - i, WIDTH), slot + i
                        if across:
                            low, high, others = empty
                            if row != top:
                                low, high = load(partial, j, n), load(partial, third + j, n)
                                others = load(partial, 2 * third + j, n)
                        low, high, others = fold(load(x, row * length + i, n), n, low, high, others)
                        if across:
                            store(partial, j, n, low)
                            store(partial, third + j, n, high)
                            store(partial, 2 * third + j, n, others)
                if not across:
                    partial[slot], partial[third + slot] = least(low), greatest(high)
                    partial[2 * third + slot] = total(others)
            begin, end = claim_share(address, job)

    return compile_loop(loop)


@functools.cache
def masked(dtype: str, streams: bool) -> Any:
    """g and a bit mask → their product in y."""
    storage = STORAGE[dtype]

    def loop(address: Any) -> None:
        job = record(address, JOB)
        g, y = view(job.g, job.g_size, storage), view(job.y, job.y_size, storage)
        mask = view(job.mask, job.mask_size, WORD)
        length = job.length
        words = (length + WIDTH - 1) // WIDTH
        begin, end = claim_share(address, job)
        while begin < end:
            for item in range(begin, end):
                top, bottom, start, stop, _group, _slot = _locate(job, item, job.tile > 1)
                for row in range(top, bottom):
                    word, i, last = np.uint64(row * words + start // WIDTH), row * length + start, row * length + stop
                    while i + WIDTH <= last:
                        _write_gradient(y, i, WIDTH, load(g, i, WIDTH), unpack(mask[word]), streams)
                        i, word = i + WIDTH, word + np.uint64(1)
                    if i < last:
                        _write_gradient(y, i, last - i, load(g, i, last - i), unpack(mask[word]), False)
            begin, end = claim_share(address, job)

    return compile_loop(loop)


@functools.cache
def from_residuals(dtype: str) -> Any:
    """g, a bit mask and the residuals in x, all one row → the masked g in y, and each item's part of the scale's."""
    storage = STORAGE[dtype]

    def loop(address: Any) -> None:
        job = record(address, JOB)
        incoming, y = view(job.g, job.g_size, storage), view(job.y, job.y_size, storage)
        mask, residuals = view(job.mask, job.mask_size, WORD), view(job.x, job.x_size, np.int16)
        partial, at = view(job.partial, job.partial_size, np.float32), _fields(_tables(job), 0, 1, False, True)
        begin, end = claim_share(address, job)
        while begin < end:
            for item in range(begin, end):
                sums, stop = splat(0.0), min((item + 1) * CHUNK, job.length)
                for i in range(item * CHUNK, stop, WIDTH):
                    n = min(stop - i, WIDTH)
                    g, kept = load(incoming, i, n), load_integers(residuals, i, n)
                    _write_gradient(y, i, n, g, unpack(mask[np.uint64(i // WIDTH)]), False)
                    inside = where(kept == splat(ABOVE), at.hi, kept * splat(1 / RESIDUAL_UNIT))
                    sums = sums + g * where(kept == splat(BELOW), at.lo, inside)
                partial[item], partial[job.items + item], partial[2 * job.items + item] = total(sums), 0, 0
            begin, end = claim_share(address, job)

    return compile_loop(loop)


@functools.cache
def dequantize(dtype: str, across: bool, affine: bool) -> Any:
    """codes → y."""
    storage = STORAGE[dtype]

    def loop(address: Any) -> None:
        job = record(address, JOB)
        codes, y = view(job.codes, job.codes_size, np.uint8), view(job.y, job.y_size, storage)
        length = job.length
        tables = _tables(job)
        begin, end = claim_share(address, job)
        while begin < end:
            for item in range(begin, end):
                top, bottom, start, stop, group, _slot = _locate(job, item, across)
                fixed = _fields(tables, group, 1, False, affine)
                for row in range(top, bottom):
                    for i in range(start, stop, WIDTH):
                        n, here = min(stop - i, WIDTH), row * length + i
                        at = _fields(tables, group + i, n, True, affine) if across else fixed
                        store(y, here, n, _values(load(codes, here, n) + at.lo, at, affine))
            begin, end = claim_share(address, job)

    return compile_loop(loop)


@functools.cache
def combine(extremes: bool, accumulate: bool) -> Any:
    """The items' partial results → three per group: three sums, or a minimum, a maximum and a sum. One thread."""

    def loop(address: Any) -> None:
        job = record(address, JOB)
        partial, results = (
            view(job.partial, job.partial_size, np.float32),
            view(job.results, job.results_size, np.float32),
        )
        third, groups, channels = partial.size // 3, results.size // 3, job.channels
        repeats, chunks = (job.tiles, 1) if job.tile > 1 else (job.repeats, job.chunks)
        for outer in range(groups // channels):
            for channel in range(channels):
                group = outer * channels + channel
                a, b, c = (np.inf, -np.inf, 0.0) if extremes else (0.0, 0.0, 0.0)
                if accumulate:
                    a, b, c = results[group], results[groups + group], results[2 * groups + group]
                for repeat in range(repeats):
                    start = ((outer * repeats + repeat) * channels + channel) * chunks
                    for slot in range(start, start + chunks):
                        a = min(a, partial[slot]) if extremes else a + partial[slot]
                        b = max(b, partial[third + slot]) if extremes else b + partial[third + slot]
                        c += partial[2 * third + slot]
                results[group], results[groups + group], results[2 * groups + group] = a, b, c

    return compile_loop(loop)
