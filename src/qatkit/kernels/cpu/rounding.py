"""The loop that rounds a tile of weights block by block, and chooses each block's scale as it comes to it.

Each lane tries one candidate for the scale, with the block's own error feedback, and the least error wins.
"""

import functools
from typing import Any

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

_SPANS = ("weights", "own", "others", "kept", "inputs", "costs", "outputs", "units", "tries", "codes", "scales", "room")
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
        store(to, start + k, _LANES, load(to, start + k, _LANES) + splat(factor) * load(of, source + k, _LANES))


@functools.cache
def _loop(levels: int, shifts: bool, signs: bool) -> Any:
    version = fingerprint()

    def loop(address: Any) -> None:
        _ = version
        task = record(address, _JOB)
        weights, own = view(task.weights, task.weights_size, np.float32), view(task.own, task.own_size, np.float32)
        others, kept = view(task.others, task.others_size, np.float32), view(task.kept, task.kept_size, np.uint8)
        inputs = view(task.inputs, task.inputs_size, np.float32)
        costs = view(task.costs, task.costs_size, np.float32)
        outputs = view(task.outputs, task.outputs_size, np.float32)
        units, tries = view(task.units, task.units_size, np.float32), view(task.tries, task.tries_size, np.float32)
        codes, spacing = view(task.codes, task.codes_size, np.float32), task.spacing
        scales, room = view(task.scales, task.scales_size, np.float32), view(task.room, task.room_size, np.float32)
        height, width, block, count = task.height, task.width, task.block, tries.size // 2
        qmin, qmax, least, most = task.qmin, task.qmax, task.least, task.most
        begin, end = claim_share(address, task)
        while begin < end:
            for item in range(begin, end):
                # For each candidate: the block's targets, which become its codes, then its scale, shift and error.
                base = item * (block + 3) * count
                last = base + block * count
                for row in range(height):
                    top = (item * height + row) * width
                    for start in range(0, width, block):
                        at, slot = top + start, 2 * ((top + start) // block)
                        low, high = np.float32(np.inf), np.float32(-np.inf)
                        for j in range(block):
                            target = weights[at + j] + own[at + j] + others[at + j]
                            low, high = min(low, target), max(high, target)
                            for c in range(0, count, _LANES):
                                store(room, base + j * count + c, _LANES, splat(target))
                        if units.size and shifts:
                            low = min(low, np.float32(0))
                        for c in range(0, count, _LANES):
                            first, second = load(tries, c, _LANES), load(tries, count + c, _LANES)
                            scale, shift = splat(low if -low > high else high) * first, splat(0.0)
                            if shifts:
                                scale, shift = splat(high - low) * first, splat(low) + splat(high - low) * second
                            if units.size:
                                scale = _as_multiple(scale, units[slot], least, most, True)
                                shift = _as_multiple(shift, units[slot + 1], least, most, False) if shifts else shift
                            else:
                                scale, shift = _as_half(scale, _SMALLEST_HALF, spacing), _as_half(shift, 0.0, spacing)
                                scale = scale if signs else copysign(scale, splat(1.0))
                            store(room, last + c, _LANES, scale)
                            store(room, last + count + c, _LANES, shift)
                            store(room, last + 2 * count + c, _LANES, splat(0.0))
                        for j in range(block):
                            for c in range(0, count, _LANES):
                                here = base + j * count + c
                                scale, shift = load(room, last + c, _LANES), load(room, last + count + c, _LANES)
                                target = load(room, here, _LANES)
                                wanted = splat(0.0) if kept.size and kept[at + j] else target
                                q = round_to((wanted - shift) / scale, levels, EVEN)
                                q = lesser(greater(q, splat(qmin)), splat(qmax))
                                value = q * scale + shift
                                store(room, here, _LANES, q)
                                error = (target - value) * (target - value) * splat(costs[start + j])
                                store(
                                    room, last + 2 * count + c, _LANES, load(room, last + 2 * count + c, _LANES) + error
                                )
                                miss, line = splat(weights[at + j]) - value, (start + j) * width + start
                                for k in range(j + 1, block if inputs.size else 0):
                                    there = base + k * count + c
                                    store(
                                        room, there, _LANES, load(room, there, _LANES) + miss * splat(inputs[line + k])
                                    )
                        best = 0
                        for c in range(1, count):
                            best = c if room[last + 2 * count + c] < room[last + 2 * count + best] else best
                        scales[slot], scales[slot + 1] = room[last + best], room[last + count + best]
                        for j in range(block):
                            code = room[base + j * count + best]
                            codes[at + j] = code
                            left = weights[at + j] - (code * scales[slot] + scales[slot + 1])
                            if inputs.size:
                                _add_multiple(own, at, inputs, (start + j) * width + start, width - start, left)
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
    block: int,
    levels: Levels,
    limits: tuple[int, int, int, int],
    shifts: bool,
    signs: bool,
    mantissa: int,
    tries: Tensor,
    costs: Tensor,
    kept: Tensor | None,
    inputs: Tensor | None,
    outputs: Tensor | None,
    units: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Round ``weights + own + others``, all ``[items, height, width]``. The items are independent.

    Return the codes, each block's scale and shift, and ``own`` after this tile's errors have been added to it.

    Args:
        own: what the errors of each row's earlier weights ask of these.
        others: likewise, those of earlier rows.
        limits: the least and the greatest code, then the same of a multiplier.
        signs: whether a scale may be negative.
        mantissa: how many of float16's ten bits a scale may use.
        tries: ``[2, candidates]``: scales in units of a block's signed peak or, with ``shifts``, of its range; and
            shifts from its low end, in units of its range.
        costs: of a squared error, by column.
        kept: the weights that get the level nearest to zero.
        inputs: the unit upper triangle ``[width, width]`` by which an error spreads along its row.
        outputs: that by which a row's errors spread to later rows, ``[items, height, height]``.
        units: for each block, what its scale and its shift must be multiples of. Without them both are float16.
    """
    items, height, width = weights.shape
    per_block = (items, height, width // block, 2)
    expected = (weights.shape,) * 4 + (
        (width, width),
        (width,),
        (items, height, height),
        per_block,
        (2, tries.shape[1]),
    )
    given = (weights, own, others, kept, inputs, costs, outputs, units, tries)
    assert all(tensor is None or tensor.shape == shape for tensor, shape in zip(given, expected, strict=True))
    assert width % block == block % _LANES == tries.shape[1] % _LANES == 0
    spans = [
        None if t is None else t.to("cpu", torch.uint8 if t is kept else torch.float32, copy=True).contiguous()
        for t in given
    ]
    like = torch.empty(0, dtype=torch.float32, device="cpu")
    codes, scales = like.new_empty(weights.shape), like.new_empty(per_block)
    spans += [codes, scales, like.new_empty(items, block + 3, tries.shape[1])]
    threads = job.threads_for(weights.numel() * tries.shape[1])
    places = [number for t in spans for number in ((0, 0) if t is None else (t.data_ptr(), t.numel()))]
    task = np.array([(0, min(threads, items), items, height, width, block, *places, *limits, 2.0**-mantissa)], _JOB)
    job.launch(_loop(checked_rules(levels, "even", "code")[0], shifts, signs), task.ctypes.data, min(threads, items))
    assert spans[1] is not None
    return codes.to(weights.device), scales.to(weights.device), spans[1].to(weights.device)
