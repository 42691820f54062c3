"""GPTQ's inner loop. It rounds a tile of weights block by block, and feeds each error to the weights still to come.

Each vector lane tries one candidate for a block's scale, with the block's own error feedback, and the least error wins.
What is read often is first copied to a thread's ``room``, since the rows of a wide matrix compete for one set of the
cache. Everything there is padded to whole vectors.
"""

import collections
import functools
import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qatkit.kernels.cpu import job
from qatkit.kernels.cpu.compiling import compile_loop
from qatkit.kernels.cpu.lanes import (
    WIDTH,
    copysign,
    greater,
    leading_power,
    lesser,
    load,
    multiply_add,
    record,
    rint,
    splat,
    store,
    view,
)
from qatkit.kernels.cpu.loops import EVEN, claim_share, inline, round_to
from qatkit.kernels.grid import checked_rules
from qatkit.kernels.rounding import Wave, Work

# Where things are in a room. The tile's inputs and own, and a row's others, have rows that are ``pitch`` apart. Then
# come a block's numbers for each weight, for each of ``count`` candidates, and for each weight and candidate.
_Places = collections.namedtuple(
    "_Places", "pitch count inputs own others factors targets weights costs kept scale shift inverse total errors codes"
)
_SPANS = (*Work._fields[:-3], "room")
_COUNTS = ("ticket", "shares", "items", "side", "in_group", "length", "block", "shifts", "signs", *Wave._fields)
_JOB = np.dtype(
    [(name, "i8") for name in _COUNTS]
    + [(field, "i8") for name in _SPANS for field in (name, f"{name}_size")]
    + [("places", "i8", len(_Places._fields))]
    + [(name, "f4") for name in ("qmin", "qmax", "least", "most", "spacing")],
    align=True,
)
_SMALLEST_HALF, _TOP_POWER = 2.0**-24, 2.0**15
_PAIR, _RUN = 2 * WIDTH, 4 * WIDTH  # So many candidates, and so many columns, are in registers at a time.


@inline
def _spread(room: Any, at: int) -> Any:
    return splat(room[np.uint64(at)])  # A signed index would be tested for counting from the end.


@inline
def _copy(to: Any, start: int, of: Any, source: int, count: int) -> None:
    for k in range(0, count, WIDTH):
        lanes = min(WIDTH, count - k)
        store(to, start + k, lanes, load(of, source + k, lanes))


@inline
def _add_rows(room: Any, at: Any, to: int, rows: int, count: int, start: int, stop: int) -> None:
    """Add ``count`` rows, each times its factor, to another row. This covers at least the columns asked for."""
    for k in range(start - start % _RUN, stop, _RUN):
        a, b = load(room, to + k, WIDTH), load(room, to + k + WIDTH, WIDTH)
        c, d = load(room, to + k + 2 * WIDTH, WIDTH), load(room, to + k + 3 * WIDTH, WIDTH)
        for row in range(count):
            factor, here = _spread(room, at.factors + row), rows + row * at.pitch + k
            a = multiply_add(factor, load(room, here, WIDTH), a)
            b = multiply_add(factor, load(room, here + WIDTH, WIDTH), b)
            c = multiply_add(factor, load(room, here + 2 * WIDTH, WIDTH), c)
            d = multiply_add(factor, load(room, here + 3 * WIDTH, WIDTH), d)
        store(room, to + k, WIDTH, a)
        store(room, to + k + WIDTH, WIDTH, b)
        store(room, to + k + 2 * WIDTH, WIDTH, c)
        store(room, to + k + 3 * WIDTH, WIDTH, d)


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
def _propose(task: Any, room: Any, at: Any, slot: int) -> None:
    """Write down each candidate's scale and shift for the block whose targets are in the room."""
    tries, super_scales = (
        view(task.tries, task.tries_size, np.float32),
        view(task.super_scales, task.super_scales_size, np.float32),
    )
    low = high = room[at.targets]
    for j in range(1, task.block):
        low, high = min(low, room[at.targets + j]), max(high, room[at.targets + j])
    if super_scales.size and task.shifts:
        low = min(low, np.float32(0))
    extent = splat(high - low if task.shifts else low if -low > high else high)
    for c in range(0, at.count, WIDTH):
        scale, shift = extent * load(tries, c, WIDTH), splat(0.0)
        if super_scales.size:
            scale = _as_multiple(scale, super_scales[slot], task.least, task.most, True)
        else:
            scale = _as_half(scale, _SMALLEST_HALF, task.spacing)
            scale = scale if task.signs else copysign(scale, splat(1.0))
        if task.shifts:
            shift = splat(low) + extent * load(tries, at.count + c, WIDTH)
            if super_scales.size:
                shift = _as_multiple(shift, super_scales[slot + 1], task.least, task.most, False)
            else:
                shift = _as_half(shift, 0.0, task.spacing)
        store(room, at.scale + c, WIDTH, scale)
        store(room, at.shift + c, WIDTH, shift)
        store(room, at.inverse + c, WIDTH, splat(1.0) / scale)
        store(room, at.total + c, WIDTH, splat(0.0))


@inline
def _try(room: Any, at: Any, rule: Any, j: int, c: int, target: Any) -> Any:
    """Round weight ``j`` by a vector of candidates, note their codes and costs, and return the errors."""
    levels, qmin, qmax = rule
    shift = load(room, at.shift + c, WIDTH)
    q = round_to((target * _spread(room, at.kept + j) - shift) * load(room, at.inverse + c, WIDTH), levels, EVEN)
    q = lesser(greater(q, qmin), qmax)
    value = multiply_add(q, load(room, at.scale + c, WIDTH), shift)
    miss, total = target - value, load(room, at.total + c, WIDTH)
    store(room, at.total + c, WIDTH, multiply_add(miss * miss, _spread(room, at.costs + j), total))
    store(room, at.codes + j * at.count + c, WIDTH, q)
    return _spread(room, at.weights + j) - value


@inline
def _try_pair(room: Any, at: Any, rule: Any, j: int, c: int, targets: Any) -> Any:
    errors = _try(room, at, rule, j, c, targets[0]), _try(room, at, rule, j, c + WIDTH, targets[1])
    store(room, at.errors + j * at.count + c, WIDTH, errors[0])
    store(room, at.errors + j * at.count + c + WIDTH, WIDTH, errors[1])
    return errors


@inline
def _moved(targets: Any, errors: Any, room: Any, share: int) -> Any:
    factor = _spread(room, share)
    return multiply_add(errors[0], factor, targets[0]), multiply_add(errors[1], factor, targets[1])


@inline
def _try_with_feedback(room: Any, at: Any, rule: Any, size: int, corner: int) -> None:
    """Try all candidates on a block whose triangle of the inputs is at ``corner``, four weights at a time."""
    for j in range(0, size, 4):
        for c in range(0, at.count, _PAIR):
            t0, t1 = _spread(room, at.targets + j), _spread(room, at.targets + j + 1)
            t2, t3 = _spread(room, at.targets + j + 2), _spread(room, at.targets + j + 3)
            w, x, y, z, line = (t0, t0), (t1, t1), (t2, t2), (t3, t3), corner + j
            for k in range(j):
                here = at.errors + k * at.count + c
                errors = load(room, here, WIDTH), load(room, here + WIDTH, WIDTH)
                w, x = _moved(w, errors, room, line), _moved(x, errors, room, line + 1)
                y, z = _moved(y, errors, room, line + 2), _moved(z, errors, room, line + 3)
                line += at.pitch
            for k in range(j, j + 4):
                errors = _try_pair(room, at, rule, k, c, w)
                w, x = _moved(x, errors, room, line + 1), _moved(y, errors, room, line + 2)
                y = _moved(z, errors, room, line + 3)
                line += at.pitch + 1


@inline
def _search(task: Any, room: Any, at: Any, levels: int, slot: int, corner: int) -> int:
    """Try all candidates on the block in the room, write down the scale and the shift of the best, and return it."""
    rule = levels, splat(task.qmin), splat(task.qmax)
    _propose(task, room, at, slot)
    if task.inputs_size:
        _try_with_feedback(room, at, rule, task.block, corner)
    else:
        for j in range(task.block):
            target = _spread(room, at.targets + j)
            for c in range(0, at.count, WIDTH):
                _try(room, at, rule, j, c, target)
    best, least = 0, room[at.total]
    for c in range(1, at.count):
        total = room[np.uint64(at.total + c)]
        best, least = c if total < least else best, min(least, total)
    scale, shift, scales = room[at.scale + best], room[at.shift + best], view(task.scales, task.scales_size, np.float32)
    scales[slot], scales[slot + 1] = scale, shift
    for j in range(task.block if task.own_size else 0):
        room[at.factors + j] = room[at.weights + j] - (room[at.codes + j * at.count + best] * scale + shift)
    return best


@inline
def _of_grid(task: Any, address: int, size: int, row: int, column: int) -> float:
    return view(address, size, np.float32)[row * task.length + column if size == task.weights_size else row]


@inline
def _round_fixed(task: Any, room: Any, at: Any, levels: int, row: int, column: int, size: int, corner: int) -> None:
    """Round the block in the room on its fixed grid, as if by the first candidate."""
    for j in range(size):
        step = _of_grid(task, task.step, task.step_size, row, column + j)
        q = round_to(splat(room[at.targets + j] * room[at.kept + j] / step), levels, EVEN)
        q = greater(q, splat(_of_grid(task, task.lowest, task.lowest_size, row, column + j)))
        q = lesser(q, splat(_of_grid(task, task.highest, task.highest_size, row, column + j)))
        store(room, at.codes + j * at.count, WIDTH, q)
        error = room[at.factors + j] = room[at.weights + j] - room[at.codes + j * at.count] * step
        for k in range(0, size if task.inputs_size else 0, WIDTH):
            shares, targets = load(room, corner + j * at.pitch + k, WIDTH), load(room, at.targets + k, WIDTH)
            store(room, at.targets + k, WIDTH, multiply_add(splat(error), shares, targets))


@inline
def _round_row(task: Any, room: Any, at: Any, levels: int, group: int, row: int, left: int, own: int) -> None:
    """Round a row's part of a tile. What other errors ask of it is in the room, at ``own`` and in ``others``."""
    weights, codes = view(task.weights, task.weights_size, np.float32), view(task.codes, task.codes_size, np.float32)
    pruned, costs = view(task.pruned, task.pruned_size, np.uint8), view(task.costs, task.costs_size, np.float32)
    width = min(task.width, task.length - left)
    for start in range(0, width, task.block):
        first, size, best = row * task.length + left + start, min(task.block, width - start), 0
        for j in range(0, size, WIDTH):
            lanes = min(WIDTH, size - j)
            weight = load(weights, first + j, lanes)
            target = weight + load(room, own + start + j, WIDTH) + load(room, at.others + start + j, WIDTH)
            store(room, at.weights + j, WIDTH, weight)
            store(room, at.targets + j, WIDTH, target)
            store(room, at.costs + j, WIDTH, load(costs, group * task.length + left + start + j, lanes))
            store(
                room, at.kept + j, WIDTH, splat(1.0) - (load(pruned, first + j, lanes) if pruned.size else splat(0.0))
            )
        rows = at.inputs + start * at.pitch
        if task.tries_size:
            best = _search(task, room, at, levels, 2 * (first // task.block), rows + start)
        else:
            _round_fixed(task, room, at, levels, row, left + start, size, rows + start)
        for j in range(size):
            codes[np.uint64(first + j)] = room[np.uint64(at.codes + j * at.count + best)]
        if task.own_size:
            _copy(weights, first, room, at.factors, size)
            if task.inputs_size:
                _add_rows(room, at, own, rows, size, start, width)
            else:
                for j in range(size):
                    room[own + start + j] += room[at.factors + j]


@functools.cache
def _loop(levels: int) -> Any:
    def loop(address: Any) -> None:
        task = record(address, _JOB)
        own, codes = view(task.own, task.own_size, np.float32), view(task.codes, task.codes_size, np.float32)
        inputs, outputs = (
            view(task.inputs, task.inputs_size, np.float32),
            view(task.outputs, task.outputs_size, np.float32),
        )
        p, side, length, each = task.places, task.side, task.length, task.room_size // task.shares
        at = _Places(
            p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7], p[8], p[9], p[10], p[11], p[12], p[13], p[14], p[15]
        )
        begin, end = claim_share(address, task)
        while begin < end:
            room = view(task.room + 4 * each * -(-begin * task.shares // task.items), each, np.float32)
            for index in range(begin, end):
                tile, item = divmod(index, task.items // task.tiles)
                top, left = max(task.top - tile * task.height, 0), task.left + tile * task.width
                group, width = item // task.in_group, min(task.width, length - left)
                if inputs.size and (index == begin or item % task.in_group == 0):
                    for k in range(width):
                        _copy(
                            room, at.inputs + k * at.pitch, inputs, (group * length + left + k) * length + left, width
                        )
                for down in range(min(task.height, side - top)):
                    row = (group * side + top + down) * task.in_group + item % task.in_group
                    its_own = at.own + down * at.pitch
                    if own.size:
                        _copy(room, its_own, own, row * length + left, width)
                    if outputs.size:
                        for k in range(down):
                            room[at.factors + k] = outputs[(item * side + top + k) * side + top + down]
                        _copy(room, at.others, codes, row * length + left, width)
                        _add_rows(room, at, at.others, at.own, down, 0, width)
                    _round_row(task, room, at, levels, group, row, left, its_own)
                    if own.size:
                        _copy(own, row * length + left, room, its_own, width)
            begin, end = claim_share(address, task)

    return compile_loop(loop)


def _padded(size: int, unit: int) -> int:
    return size + -size % unit


def _room(work: Work, wave: Wave, count: int) -> tuple[list[int], int]:
    """Return the ``_Places`` of a room, and its size."""
    pitch, block = _padded(wave.width, _RUN) + WIDTH, _padded(work.block, WIDTH)
    inputs = 0 if work.inputs is None else (wave.width + 4) * pitch
    sizes = [inputs, wave.height * pitch, pitch, _padded(max(wave.height, block), WIDTH)]
    *starts, size = itertools.accumulate([*sizes, *[block] * 4, *[count] * 4, *[block * count] * 2], initial=0)
    return [pitch, count, *starts], size


def round_tiles(work: Work, wave: Wave) -> None:
    """Round a wave's tiles in place. Those of another device are copied here and back."""
    if not work.weights.is_cpu:
        for place in wave.places():
            _round_copy(work.tile(*place))
        return
    (groups, side, in_group, length), count = work.weights.shape, WIDTH
    if work.tries is not None:  # The last candidate fills up the vectors.
        count = _padded(work.tries.shape[1], WIDTH if work.inputs is None else _PAIR)
        work = work._replace(
            tries=torch.cat([work.tries, work.tries[:, -1:].expand(2, count - work.tries.shape[1])], 1)
        )
    items, search = wave.tiles * groups * in_group, work.search
    threads = min(job.threads_for(items * wave.height * wave.width * count), items)
    places, size = _room(work, wave, count)
    tensors = (*work.tensors(), work.weights.new_zeros(threads, size))
    spans = [number for t in tensors for number in ((0, 0) if t is None else (t.data_ptr(), t.numel()))]
    counts = (0, threads, items, side, in_group, length, work.block, search.shifts, search.signs, *wave)
    task = np.array([(*counts, *spans, places, *search.limits, 2.0**-search.mantissa)], _JOB)
    job.launch(_loop(checked_rules(work.levels, "even", "code")[0]), task.ctypes.data, threads)


def _round_copy(tile: Work) -> None:
    here = Work(*(part.cpu().contiguous() if isinstance(part, Tensor) else part for part in tile))  # type: ignore[arg-type]
    round_tiles(here, Wave(0, 0, 1, here.weights.shape[1], here.weights.shape[3]))
    for name in ("codes", "scales") if tile.own is None else ("codes", "scales", "weights", "own"):
        if getattr(tile, name) is not None:
            getattr(tile, name).copy_(getattr(here, name))
