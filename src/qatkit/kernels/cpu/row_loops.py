"""The loops over the rows of many weights. An item is one row, and the table of rows lies where codes usually do."""

import functools
from typing import Any

import numpy as np

from qatkit.kernels.cpu.compiling import compile_loop
from qatkit.kernels.cpu.job import JOB
from qatkit.kernels.cpu.lanes import (
    WIDTH,
    first,
    floor,
    greater,
    greatest,
    least,
    lesser,
    load,
    record,
    rint,
    splat,
    store,
    store_exact,
    total,
    view,
    where,
)
from qatkit.kernels.cpu.loops import STORAGE, claim_share, fold, inline
from qatkit.kernels.rows import FIELDS, LARGEST_BOUND, SMALLEST_SCALE

_LANES = np.arange(WIDTH, dtype=np.float32)


@inline
def _fold_pairs(x: Any, distance: int, low: Any, high: Any) -> Any:
    """Fold in each ``x[i] + x[i + distance]`` for which ``i // distance`` is even, or for all i if it is negative."""
    half, wrapping = splat((-2.0 if distance < 0 else 1.0) * distance), max(-distance - 1, 0)
    distance = abs(distance)
    end, period, others = x.size - distance, splat(2.0 * distance), splat(0.0)
    for i in range(0, wrapping, WIDTH):  # The last channel of each position meets the first one of the next.
        n = min(wrapping - i, WIDTH)
        low, high, others = fold(load(x, end + i, n) + load(x, i + 1, n), WIDTH, low, high, others)
    # Each lane's place in its period, and how far that moves from one vector to the next.
    place, advance = load(_LANES, 0, WIDTH), splat(1.0 * (WIDTH % (2 * distance)))
    place = place - period * floor((place + splat(0.5)) / period)
    for i in range(0, end, WIDTH):
        n = min(end - i, WIDTH)
        sums = where(place < half, load(x, i, n) + load(x, i + distance, n), splat(0.0))
        low, high, others = fold(sums, WIDTH, low, high, others)
        place = place + advance
        place = where(place < period, place, place - period)
    return low, high


@functools.cache
def quantize(dtype: str, fits: bool) -> Any:
    """The weights from x on → y. If it ``fits`` the scales to the rows' extremes, it writes them to the table."""
    storage, width = STORAGE[dtype], np.dtype(STORAGE[dtype]).itemsize

    def loop(address: Any) -> None:
        job = record(address, JOB)
        rows, scales = view(job.codes, job.codes_size, np.int64), view(job.table, job.table_size, np.float32)
        y = view(job.y, job.y_size, storage)
        begin, end = claim_share(address, job)
        while begin < end:
            for row in range(begin, end):
                source, target, length = rows[FIELDS * row], rows[FIELDS * row + 1], rows[FIELDS * row + 2]
                qmin, qmax = np.float32(rows[FIELDS * row + 3]), np.float32(rows[FIELDS * row + 4])
                x, whole = view(job.x + source * width, length, storage), length - length % WIDTH
                if fits:
                    low, high, others = splat(np.inf), splat(-np.inf), splat(0.0)
                    for i in range(0, whole, WIDTH):
                        low, high, others = fold(load(x, i, WIDTH), WIDTH, low, high, others)
                    if whole < length:
                        low, high, others = fold(load(x, whole, length - whole), length - whole, low, high, others)
                    distance = rows[FIELDS * row + 5]
                    if distance != 0:
                        low, high = _fold_pairs(x, distance, low, high)
                    fitted = max(-least(low), greatest(high)) / qmax
                    scales[row] = min(
                        max(fitted, np.float32(SMALLEST_SCALE)), np.float32(LARGEST_BOUND / rows[FIELDS * row + 4])
                    )
                scale, lo, hi = splat(scales[row]), splat(qmin), splat(qmax)
                for i in range(0, whole, WIDTH):
                    store(y, target + i, WIDTH, lesser(hi, greater(lo, rint(load(x, i, WIDTH) / scale))) * scale)
                if whole < length:
                    n = length - whole
                    store(y, target + whole, n, lesser(hi, greater(lo, rint(load(x, whole, n) / scale))) * scale)
            begin, end = claim_share(address, job)

    return compile_loop(loop)


@functools.cache
def gradients(dtype: str) -> Any:
    """The weights from x on, and their gradients in y → those masked in place, and each scale's in the results."""
    storage, width = STORAGE[dtype], np.dtype(STORAGE[dtype]).itemsize

    def loop(address: Any) -> None:
        job = record(address, JOB)
        rows, scales = view(job.codes, job.codes_size, np.int64), view(job.table, job.table_size, np.float32)
        y, results = view(job.y, job.y_size, storage), view(job.results, job.results_size, np.float32)
        begin, end = claim_share(address, job)
        while begin < end:
            for row in range(begin, end):
                source, target, length = rows[FIELDS * row], rows[FIELDS * row + 1], rows[FIELDS * row + 2]
                lo, hi = splat(np.float32(rows[FIELDS * row + 3])), splat(np.float32(rows[FIELDS * row + 4]))
                x, scale, sums = view(job.x + source * width, length, storage), splat(scales[row]), splat(0.0)
                for i in range(0, length, WIDTH):
                    n = min(length - i, WIDTH)
                    g, v = load(y, target + i, n), load(x, i, n) / scale
                    q = lesser(hi, greater(lo, rint(v)))
                    inside = q == rint(v)
                    store_exact(y, target + i, n, g * where(inside, splat(1.0), splat(0.0)))
                    sums = sums + where(first(n), g * where(inside, q - v, q), splat(0.0))
                results[row] = total(sums)
            begin, end = claim_share(address, job)

    return compile_loop(loop)


@functools.cache
def exact_codes() -> Any:
    """Float32 rows in x, with a scale for each or for all → their codes plus ``floor``, as bytes that wrap around.

    The first of the results becomes 1 if a value is no level of its grid.
    """

    def loop(address: Any) -> None:
        job = record(address, JOB)
        x, codes = view(job.x, job.x_size, np.float32), view(job.codes, job.codes_size, np.uint8)
        scales, results = view(job.table, job.table_size, np.float32), view(job.results, job.results_size, np.float32)
        lo, hi, offset, zero, length = splat(job.qmin), splat(job.qmax), splat(job.floor), splat(0.0), job.length
        begin, end = claim_share(address, job)
        while begin < end:
            misses = zero
            for row in range(begin, end):
                scale, stop = splat(scales[min(row, scales.size - 1)]), min((row + 1) * length, x.size)
                inverse = splat(1.0) / scale
                for i in range(row * length, stop, WIDTH):
                    n = min(stop - i, WIDTH)
                    values = load(x, i, n)
                    q = lesser(hi, greater(lo, rint(values * inverse)))
                    misses = where(q * scale == values, misses, splat(1.0))
                    store(codes, i, n, q + where(q + offset < zero, offset + splat(256.0), offset))
            if greatest(misses) > 0:
                results[0] = 1
            begin, end = claim_share(address, job)

    return compile_loop(loop)
