"""Quantizing a DTensor: each rank works on its own part, with its part of a grid that all ranks hold whole."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qatkit import kernels
from qatkit.formats.groups import Groups, Pairs, Tokens
from qatkit.kernels import Grid
from qatkit.kernels.rows import PAIRS_FROM
from qatkit.support.collectives import Ranks, max_over_ranks
from qatkit.support.sharding import is_dtensor
from qatkit.support.torch_internals import local_window


def gathered(offsets: Any) -> Tensor:
    """Return learned offsets whole. They arrive sharded if FSDP wraps the layer that hosts the engine by itself."""
    if not is_dtensor(offsets):
        return offsets
    from torch.distributed.tensor import Partial

    return offsets.full_tensor(grad_placements=[Partial("avg")] * offsets.device_mesh.ndim)


def _settled(x: Any) -> Any:
    """Return ``x`` with any pending sum over ranks done, since rounding does not commute with it."""
    from torch.distributed.tensor import Replicate

    placements = [Replicate() if placement.is_partial() else placement for placement in x.placements]
    return x if placements == list(x.placements) else x.redistribute(placements=placements)


def _window(x: Any, groups: Groups) -> tuple[slice, ...] | None:
    """Return which of the stored scales this rank's part of ``x`` has, or None if its edges cut through a block."""
    sizes, starts = local_window(x)
    spans = [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]
    axis, block = groups
    if isinstance(groups, Tokens):
        return tuple(spans[:-1])
    if axis is None or block is None:
        return () if axis is None else (spans[axis],)
    if starts[axis] % block:
        return None
    spans[axis] = slice(starts[axis] // block, -(-spans[axis].stop // block))
    return tuple(spans)


def on_parts(x: Any, groups: Groups, grid: Grid, quantize: Callable[[Groups, Tensor, Grid], Tensor]) -> Tensor:
    """Apply ``quantize`` to this rank's part. A learned grid's gradient is summed over the ranks that share ``x``."""
    x = _settled(x)
    for dimension, placement in enumerate(x.placements):
        if not placement.is_replicate():
            ranks = Ranks(x.device_mesh.get_group(dimension))
            grid = grid.map(lambda t, ranks=ranks: ranks.copy(t) if t.requires_grad else t)
    window = _window(x, groups)
    if window is None:
        grid = grid.map(lambda scales: groups.expand(scales, x.shape))
        groups = Groups(groups.axis, 1)
        window = _window(x, groups)
    assert window is not None
    y = quantize(groups, x.to_local(), grid.map(lambda scales: scales[window]))
    return type(x).from_local(y, x.device_mesh, x.placements, run_check=False, shape=x.shape, stride=x.stride())


def _own_extremes(x: Any, groups: Groups) -> Tensor:
    """Return minus the least and the greatest value of every group, as far as this rank holds them."""
    if isinstance(groups, Pairs) and x.shape[1 - (groups.axis or 0)] % (PAIRS_FROM * x.device_mesh.size()):
        low, high = groups.min_max(x.full_tensor())  # A pair may lie on two ranks.
        return torch.stack([-low, high])
    part, window = x.to_local(), _window(x, groups)
    shape = (*x.shape[:-1], 1) if isinstance(groups, Tokens) else groups.shape(x.shape)
    if window is None:
        window = _window(x, Groups(groups.axis, 1))
        assert window is not None
        padded = part.new_full(x.shape, math.nan)
        padded[window] = part
        part, window = padded, ()
    low, high = groups.min_max(part)
    found = torch.full((2, *shape), -math.inf, dtype=kernels.widen(low).dtype, device=part.device)
    found[(slice(None), *window)] = torch.stack([-low, high])
    return found


@torch.no_grad()
def extremes(pairs: Sequence[tuple[Any, Groups]]) -> list[tuple[Tensor, Tensor]]:
    """Return what ``Groups.min_max`` gives for whole tensors of one mesh, in one collective per axis of the mesh."""
    parts = [_own_extremes(_settled(x.detach()), groups) for x, groups in pairs]
    flat, mesh = torch.cat([part.flatten() for part in parts]), pairs[0][0].device_mesh
    for dimension in range(mesh.ndim):
        flat = max_over_ranks(flat, mesh.get_group(dimension))
    found = (piece.view_as(part) for piece, part in zip(flat.split([p.numel() for p in parts]), parts, strict=True))
    return [(-both[0], both[1]) for both in found]
