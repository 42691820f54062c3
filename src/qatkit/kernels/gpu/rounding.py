"""GPTQ's inner loop on a GPU: one launch for each wave of tiles. Nothing here waits for the device."""

from typing import Any

from triton import cdiv, next_power_of_2

from qatkit.kernels.gpu import rounding_programs
from qatkit.kernels.gpu.fallback import or_else
from qatkit.kernels.gpu.launch import launch
from qatkit.kernels.grid import checked_rules
from qatkit.kernels.rounding import Wave, Work

_PROGRAMS = 512  # Independent rows are dealt out to about so many programs, which fill any GPU.
_MOST_WARPS = 16  # With more, a thread would have too few registers for a block's targets.


def _on_cpu(work: Work, wave: Wave) -> None:
    from qatkit.kernels.cpu import rounding  # Importing the compiler takes long.

    rounding.round_tiles(work, wave)


@or_else(_on_cpu)
def round_tiles(work: Work, wave: Wave) -> None:
    """Round a wave's tiles in place."""
    checked_rules(work.levels, "even", "code")
    (groups, side, in_group, length), block, search = work.weights.shape, work.block, work.search
    programs = wave.tiles * groups * in_group
    if work.outputs is None:
        wave = wave._replace(height=min(cdiv(programs, _PROGRAMS), in_group))
        programs = wave.tiles * groups * cdiv(in_group, wave.height)
    count, grid = 1 if work.tries is None else work.tries.shape[1], (work.step, work.lowest, work.highest)
    padded, slots, candidates = map(next_power_of_2, (block, cdiv(wave.width, block), count))
    room = slots * (padded + candidates * (2 if work.inputs is None else 2 + block))
    tensors: tuple[Any, ...] = work.tensors()
    launch(
        rounding_programs.round_tiles,
        programs,
        *tensors,
        work.weights.new_empty(programs, room),
        (*map(float, search.limits), 2.0**-search.mantissa),
        *(side, in_group, length, count, *wave),
        BLOCK=block,
        PADDED=padded,
        STAGE=block // 4 if work.inputs is not None and block % 4 == 0 else block,
        SLOTS=slots,
        CANDIDATES=candidates,
        ROOM=room,
        WIDE=sum(1 << bit for bit, part in enumerate(grid) if part is not None and part.shape[3] > 1),
        LEVELS=work.levels,
        SHIFTS=search.shifts,
        SIGNS=search.signs,
        num_warps=min(cdiv(slots * max(padded, candidates), 32), _MOST_WARPS),
    )
