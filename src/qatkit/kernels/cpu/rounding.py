"""GPTQ's inner loop. It rounds a tile of weights block by block, and feeds each error to the weights still to come.

Each vector lane tries one candidate for a block's scale, with the block's own error feedback, and the least error wins.
On a fixed grid there is nothing to choose, and all lanes do the same.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qatkit.kernels.cpu import job
from qatkit.kernels.cpu.compiling import compile_loop, fingerprint
from qatkit.kernels.cpu.lanes import (
    copysign,
    greater,
    leading_power,
    lesser,
    load,
    record,
    rint,
    splat,
    store,
    view,
)
from qatkit.kernels.cpu.loops import EVEN, claim_share, inline, round_to
from qatkit.kernels.grid import Levels, checked_rules

_SPANS = (
    *("weights", "own", "others", "pruned", "grid", "inputs", "costs", "outputs", "super_scales", "tries"),
    *("codes", "scales", "room"),
)
_LANES = 8  # Some blocks are no longer than this, so wider vectors are used in part.
_COUNTS = ("ticket", "shares", "items", "height", "width", "block")
_NUMBERS = ("qmin", "qmax", "least", "most", "spacing")
_JOB = np.dtype(
    [(name, "i8") for name in _COUNTS]
    + [(field, "i8") for name in _SPANS for field in (name, f"{name}_size")]
    + [(name, "f4") for name in _NUMBERS],
    align=True,
)
_SMALLEST_HALF, _TOP_POWER = 2.0**-24, 2.0**15


class RoundedTile(NamedTuple):
    """The result of ``round_tile``.

    Attributes:
        scales: each block's scale and shift, if they were searched.
        errors: the weights less their rounded values.
        own: the argument of that name, with this tile's errors added.
    """

    codes: Tensor
    scales: Tensor
    errors: Tensor
    own: Tensor


@inline
def _as_half(x: Any, least: float, spacing: float) -> Any:
    size = lesser(greater(copysign(x, splat(1.0)), splat(least)), splat(_TOP_POWER * (2 - spacing)))
    quantum = greater(leading_power(size) * splat(spacing), splat(_SMALLEST_HALF))
    return copysign(rint(size / quantum) * quantum, x)


@inline
def _as_multiple(x: Any, unit: float, least: float, most: float, skips_zero: bool) -> Any:
    count = x / splat(unit)
    if skips_zero:
        count = copysign(greater(copysign(count, splat(1.0)), splat(1.0)), count)
    return lesser(greater(rint(count), splat(least + (skips_zero and least == 0))), splat(most)) * splat(unit)


@inline
def _add_multiple(to: Any, start: int, of: Any, source: int, count: int, factor: float) -> None:
    for k in range(0, count, _LANES):
        lanes = min(_LANES, count - k)
        store(to, start + k, lanes, load(to, start + k, lanes) + splat(factor) * load(of, source + k, lanes))


@functools.cache
def _loop(levels: int, shifts: bool, signs: bool) -> Any:
    version = fingerprint()

    def loop(address: Any) -> None:
        _ = version
        task = record(address, _JOB)
        weights, own = view(task.weights, task.weights_size, np.float32), view(task.own, task.own_size, np.float32)
        others, grid = view(task.others, task.others_size, np.float32), view(task.grid, task.grid_size, np.float32)
        pruned, inputs = view(task.pruned, task.pruned_size, np.uint8), view(task.inputs, task.inputs_size, np.float32)
        costs = view(task.costs, task.costs_size, np.float32)
        outputs = view(task.outputs, task.outputs_size, np.float32)
        super_scales, tries = (
            view(task.super_scales, task.super_scales_size, np.float32),
            view(task.tries, task.tries_size, np.float32),
        )
        codes, spacing = view(task.codes, task.codes_size, np.float32), task.spacing
        scales, room = view(task.scales, task.scales_size, np.float32), view(task.room, task.room_size, np.float32)
        height, width, block, count = task.height, task.width, task.block, max(tries.size // 2, _LANES)
        qmin, qmax, least, most = task.qmin, task.qmax, task.least, task.most
        begin, end = claim_share(address, task)
        while begin < end:
            for item in range(begin, end):
                # For each candidate: the block's targets, which become its codes, then its scale, shift and error.
                base = item * (block + 3) * count
                last = base + block * count
                group = item * (costs.size // width) // task.items
                for row in range(height):
                    top = (item * height + row) * width
                    for start in range(0, width, block):
                        at, slot, column = top + start, 2 * ((top + start) // block), group * width + start
                        size, low, high = min(block, width - start), np.float32(np.inf), np.float32(-np.inf)
                        for j in range(size):
                            target = weights[at + j] + own[at + j] + others[at + j]
                            low, high = min(low, target), max(high, target)
                            for c in range(0, count, _LANES):
                                store(room, base + j * count + c, _LANES, splat(target))
                        if super_scales.size and shifts:
                            low = min(low, np.float32(0))
                        for c in range(0, tries.size // 2, _LANES):
                            first, second = load(tries, c, _LANES), load(tries, count + c, _LANES)
                            scale, shift = splat(low if -low > high else high) * first, splat(0.0)
                            if shifts:
                                scale, shift = splat(high - low) * first, splat(low) + splat(high - low) * second
                            if super_scales.size:
                                scale = _as_multiple(scale, super_scales[slot], least, most, True)
                                shift = (
                                    _as_multiple(shift, super_scales[slot + 1], least, most, False) if shifts else shift
                                )
                            else:
                                scale, shift = _as_half(scale, _SMALLEST_HALF, spacing), _as_half(shift, 0.0, spacing)
                                scale = scale if signs else copysign(scale, splat(1.0))
                            store(room, last + c, _LANES, scale)
                            store(room, last + count + c, _LANES, shift)
                            store(room, last + 2 * count + c, _LANES, splat(0.0))
                        for j in range(size):
                            if grid.size:
                                store(room, last, _LANES, splat(grid[at + j]))
                                qmin, qmax = grid[weights.size + at + j], grid[2 * weights.size + at + j]
                            for c in range(0, count, _LANES):
                                here, total = base + j * count + c, last + 2 * count + c
                                scale, shift = load(room, last + c, _LANES), load(room, last + count + c, _LANES)
                                target = load(room, here, _LANES)
                                wanted = splat(0.0) if pruned.size and pruned[at + j] else target
                                q = round_to((wanted - shift) / scale, levels, EVEN)
                                q = lesser(greater(q, splat(qmin)), splat(qmax))
                                value = q * scale + shift
                                store(room, here, _LANES, q)
                                cost = (target - value) * (target - value) * splat(costs[column + j])
                                store(room, total, _LANES, load(room, total, _LANES) + cost)
                                error, line = splat(weights[at + j]) - value, (column + j) * width + start
                                for k in range(j + 1, size if inputs.size else 0):
                                    there, share = base + k * count + c, splat(inputs[line + k])
                                    store(room, there, _LANES, load(room, there, _LANES) + error * share)
                        best = 0
                        for c in range(1, tries.size // 2):
                            best = c if room[last + 2 * count + c] < room[last + 2 * count + best] else best
                        if scales.size:
                            scales[slot], scales[slot + 1] = room[last + best], room[last + count + best]
                        for j in range(size):
                            codes[at + j] = room[base + j * count + best]
                            step = grid[at + j] if grid.size else room[last + best]
                            left = weights[at + j] - (codes[at + j] * step + room[last + count + best])
                            weights[at + j] = left
                            if inputs.size:
                                _add_multiple(own, at, inputs, (column + j) * width + start, width - start, left)
                            else:
                                own[at + j] += left
                    for later in range(row + 1, height if outputs.size else 0):
                        factor = outputs[(item * height + row) * height + later]
                        _add_multiple(others, top + (later - row) * width, own, top, width, factor)
            begin, end = claim_share(address, task)

    return compile_loop(loop)


def round_tile(
    weights: Tensor,
    own: Tensor,
    others: Tensor,
    *,
    levels: Levels,
    block: int,
    costs: Tensor,
    pruned: Tensor | None,
    inputs: Tensor | None,
    outputs: Tensor | None,
    grid: Tensor | None = None,
    tries: Tensor | None = None,
    super_scales: Tensor | None = None,
    limits: tuple[int, int, int, int] = (0, 0, 0, 0),
    shifts: bool = False,
    signs: bool = False,
    mantissa: int = 0,
) -> RoundedTile:
    """Round ``weights + own + others``, all ``[items, height, width]``, on a fixed ``grid`` or the best of ``tries``.

    The items are independent. They fall into equal groups, each of which has its own ``costs`` and ``inputs``.

    Args:
        own: what the errors of each row's earlier weights ask of these.
        others: likewise, those of earlier rows.
        costs: of a squared error, ``[groups, width]``.
        pruned: the weights that get the level nearest to zero.
        inputs: the unit upper triangles by which an error spreads along its row, ``[groups, width, width]``.
        outputs: those by which a row's errors spread to later rows, ``[items, height, height]``.
        grid: each weight's step, least code and greatest code, ``[3, items, height, width]``.
        tries: ``[2, candidates]``: scales in units of a block's signed peak or, with ``shifts``, of its range; and
            shifts from its low end, in units of its range. The arguments after this one belong to that search.
        super_scales: for each block, what its scale and its shift must be multiples of. Without them both are float16.
        limits: the least and the greatest code, then the same of a multiplier.
        signs: whether a scale may be negative.
        mantissa: how many of float16's ten bits a scale may use.
    """
    (items, height, width), groups = weights.shape, len(costs)
    count, per_block = (_LANES, (0,)) if tries is None else (tries.shape[1], (items, height, width // block, 2))
    given = (weights, own, others, pruned, grid, inputs, costs, outputs, super_scales, tries)
    expected = (*[weights.shape] * 4, (3, *weights.shape), (groups, width, width), (groups, width))
    expected += ((items, height, height), per_block, (2, count))
    assert all(tensor is None or tensor.shape == shape for tensor, shape in zip(given, expected, strict=True))
    assert (grid is None) != (tries is None) and items % groups == count % _LANES == 0
    assert tries is None or width % block == 0
    spans: list[Any] = [
        None if t is None else t.to("cpu", torch.uint8 if t is pruned else torch.float32, copy=True).contiguous()
        for t in given
    ]
    errors, own = spans[:2]  # The loop overwrites both.
    codes, scales = errors.new_empty(weights.shape), errors.new_empty(per_block)
    spans += [codes, scales, errors.new_zeros(items, block + 3, count)]
    threads = min(job.threads_for(weights.numel() * count), items)
    places = [number for t in spans for number in ((0, 0) if t is None else (t.data_ptr(), t.numel()))]
    task = np.array([(0, threads, items, height, width, block, *places, *limits, 2.0**-mantissa)], _JOB)
    job.launch(_loop(checked_rules(levels, "even", "code")[0], shifts, signs), task.ctypes.data, threads)
    return RoundedTile(*(tensor.to(weights.device) for tensor in (codes, scales, errors, own)))
