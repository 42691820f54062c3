"""The loop that moves many ranges one step on, as ``quantizers/bank.py`` does with operators."""

import functools
from typing import Any

import numpy as np

from qatkit.kernels.cpu.compiling import compile_loop
from qatkit.kernels.cpu.job import JOB
from qatkit.kernels.cpu.lanes import record, view
from qatkit.kernels.cpu.loops import inline
from qatkit.kernels.rows import ANCHOR_COLUMNS, ANCHOR_MARGIN, LARGEST_BOUND, SMALLEST_SCALE

f32 = np.float32


@inline
def _toward(old: Any, new: Any, share: Any) -> Any:
    return old + share * (new - old) if share < 0.5 else new - (new - old) * (f32(1) - share)


@inline
def _grown(anchors: Any, at: Any, found: Any, margin: Any) -> Any:
    reach = found / (anchors[at + 2] + margin)
    grown = (anchors[at] + margin) * min(found / (anchors[at + 4] + margin), reach * reach)
    return min(found, max(anchors[at], grown)), reach > 1


@inline
def _shown(anchors: Any, at: Any, bottom: Any, top: Any) -> Any:
    margin = (anchors[at] + anchors[at + 1]) * f32(ANCHOR_MARGIN)
    below, is_deeper = _grown(anchors, at, -bottom, margin)
    above, is_higher = _grown(anchors, at + 1, top, margin)
    if not (is_deeper or is_higher or max(-bottom, top) < anchors[at + 6]):
        below, above = anchors[at], anchors[at + 1]
    return (-below, above) if margin > 0 else (bottom, top)


@functools.cache
def advance(moves: bool, symmetric: bool) -> Any:
    """The spans are the statistics, the rank's own, the ends, scales, zero points, counts, weights and anchors."""

    def loop(address: Any) -> None:
        job = record(address, JOB)
        seen, own, ends = view(job.x, job.x_size, f32), view(job.g, job.g_size, f32), view(job.y, job.y_size, f32)
        scales, zeros = view(job.mask, job.mask_size, f32), view(job.codes, job.codes_size, np.int32)
        counts, weights = view(job.table, job.table_size, np.int64), view(job.zero, job.zero_size, f32)
        anchors = view(job.partial, job.partial_size, f32)
        qmin, qmax, least_share, start = job.qmin, job.qmax, job.floor, job.ceiling
        for i in range(scales.size):
            low, high = ends[2 * i], ends[2 * i + 1]
            if seen[3 * i] <= seen[3 * i + 1]:
                bottom = min(max(seen[3 * i], f32(-LARGEST_BOUND)), f32(0))
                top = min(max(seen[3 * i + 1], f32(0)), f32(LARGEST_BOUND))
                if counts[2 * i] <= 0:
                    low, high = bottom, top
                    if weights.size:
                        weights[i] = start
                elif moves:
                    if anchors.size:
                        bottom, top = _shown(anchors, ANCHOR_COLUMNS * i, bottom, top)
                    weights[i] += f32(1)
                    share = max(f32(1) / weights[i], least_share)
                    low, high = _toward(low, bottom, share), _toward(high, top, share)
                counts[2 * i] = max(counts[2 * i], 0) + 1
            ends[2 * i], ends[2 * i + 1] = low, high
            counts[2 * i + 1] += np.int64(seen[3 * i + 2])
            if symmetric:
                scale = min(max(max(-low, high) / qmax, f32(SMALLEST_SCALE)), f32(LARGEST_BOUND / np.float64(qmax)))
            else:
                scale = max((high - low) / (qmax - qmin), f32(SMALLEST_SCALE))
                zeros[i] = np.int32(min(max(qmin - np.rint(low / scale), qmin), qmax))
            scales[i] = f32(1) if counts[2 * i] < 0 else scale
            own[3 * i], own[3 * i + 1], own[3 * i + 2] = np.inf, -np.inf, 0

    return compile_loop(loop)
