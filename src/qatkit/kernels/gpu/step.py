"""Launching the kernels of a usual training step. Each has the reference to fall back on, with the same layouts."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qatkit.kernels import reference
from qatkit.kernels.gpu import fallback, step_programs
from qatkit.kernels.gpu.fallback import or_else
from qatkit.kernels.gpu.launch import launch
from qatkit.kernels.grid import ABOVE, BELOW, RESIDUAL_UNIT, Grid, checked_rules
from qatkit.kernels.layout import BitMask, Layout
from qatkit.kernels.rows import LARGEST_BOUND, SMALLEST_SCALE, RowTable, pair_sums

_BLOCK, _ROW_BLOCK = 2048, 512


def _plain_quantize(
    loops: "PerTensorLoops", x: Tensor, grid: Grid, inplace: bool, seen: Any, mask: bool, codes: bool, keeps: bool
) -> tuple[Any, ...]:
    grid, residuals = grid._replace(clip=loops.clip), None
    if keeps:
        terms = reference.evaluate(x.as_strided((x.numel(),), (1,)), grid.map(lambda field: field.reshape(())))
        outside = torch.where(terms.below, BELOW, ABOVE)
        residuals = torch.where(terms.inside, ((terms.q - terms.v) * RESIDUAL_UNIT).round(), outside).to(torch.int16)
    y, bits, indices = fallback.quantize(x, grid, inplace=inplace, mask=mask, codes=codes, seen=seen)
    return y, bits and bits.bits, indices, residuals


def _plain_masked(loops: "PerTensorLoops", g: Tensor, bits: Tensor, overwrite: bool) -> Tensor:
    return fallback.masked(g, BitMask(bits, loops.layout, g.shape, g.stride()))


def _plain_from_residuals(
    loops: "PerTensorLoops", g: Tensor, bits: Tensor, residuals: Tensor, grid: Grid, overwrite: bool
) -> tuple[Tensor, Tensor]:
    slopes = reference.slopes(residuals, grid).as_strided(g.shape, g.stride())
    return _plain_masked(loops, g, bits, False), (g * slopes).sum()


class PerTensorLoops:
    """The kernels for dense tensors of one shape on a grid with one scale."""

    def __init__(self, layout: Layout, x: Tensor, grid: Grid) -> None:
        checked_rules(grid.levels, grid.rounding, grid.inside)
        self.layout, self.size, self.clip = layout, x.numel(), grid.clip
        self.mask_bytes, self.programs = -(-self.size // 8), -(-self.size // _BLOCK)
        self.numbers = float(grid.qmin), float(grid.qmax), *map(float, grid.clip or (-math.inf, math.inf))
        # Ends at infinity change nothing, unless infinities are to pass a gradient.
        clips = bool(grid.clip) or grid.inside != "all"
        self.rules = {"LEVELS": grid.levels, "ROUNDING": grid.rounding, "INSIDE": grid.inside, "CLIP": clips}

    def _launch(self, kernel: Any, *args: Any, **rules: Any) -> None:
        launch(kernel, self.programs, *args, self.size, self.numbers, **rules, BLOCK=_BLOCK, num_warps=4)

    @or_else(_plain_quantize)
    def quantize(
        self, x: Tensor, grid: Grid, inplace: bool, seen: Tensor | None, mask: bool, codes: bool, keeps: bool
    ) -> tuple[Any, ...]:
        y = x if inplace else torch.empty_like(x)
        bits = x.new_empty(self.mask_bytes, dtype=torch.uint8) if mask else None
        indices = torch.empty_like(x, dtype=torch.uint8) if codes else None
        residuals = x.new_empty(self.size, dtype=torch.int16) if keeps else None
        self._launch(
            step_programs.quantize, x, y, bits, indices, residuals, seen, grid.scale, grid.zero_point, **self.rules
        )
        return y, bits, indices, residuals

    @or_else(_plain_masked)
    def masked(self, g: Tensor, bits: Tensor, overwrite: bool) -> Tensor:
        self._launch(step_programs.masked, g, y := g if overwrite else torch.empty_like(g), bits, None, None, None)
        return y

    @or_else(_plain_from_residuals)
    def from_residuals(
        self, g: Tensor, bits: Tensor, residuals: Tensor, grid: Grid, overwrite: bool
    ) -> tuple[Tensor, Tensor]:
        y, partial = g if overwrite else torch.empty_like(g), grid.scale.new_empty(self.programs)
        self._launch(step_programs.masked, g, y, bits, residuals, partial, grid.zero_point)
        return y, partial.sum()

    @or_else(lambda loops, codes, grid, dtype: reference.dequantize(codes, grid, dtype))
    def dequantize(self, codes: Tensor, grid: Grid, dtype: torch.dtype) -> Tensor:
        self._launch(
            step_programs.dequantize, codes, y := torch.empty_like(codes, dtype=dtype), grid.scale, grid.zero_point
        )
        return y


def _grids(rows: RowTable, scales: Tensor) -> list[Grid]:
    parts = zip(rows.weights, scales.split(rows.counts), rows.limits, strict=True)
    return [Grid(scale.view(-1, *[1] * (weight.dim() - 1)), None, *limits) for weight, scale, limits in parts]


def _plain_rows(rows: RowTable, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    if scales is None:
        fitted = []
        for weight, (_, qmax), paired in zip(rows.weights, rows.limits, rows.paired, strict=True):
            values = weight.detach().reshape(len(weight), -1)
            values = torch.cat([values, pair_sums(weight.detach())], 1) if paired else values
            low, high = reference.min_max(values, (len(weight), 1))
            fitted.append(
                reference.divide(torch.maximum(-low, high), qmax).clamp(SMALLEST_SCALE, LARGEST_BOUND / qmax).flatten()
            )
        scales = torch.cat(fitted)
    flat = rows.weights[0].new_empty(rows.size)
    for weight, grid, result in zip(rows.weights, _grids(rows, scales), rows.split(flat), strict=True):
        result.copy_(reference.quantize(weight.detach(), grid).values)
    return flat, scales


def _plain_row_gradients(rows: RowTable, g: Tensor, scales: Tensor) -> Tensor:
    sums = []
    for weight, grid, own in zip(rows.weights, _grids(rows, scales), rows.split(g), strict=True):
        found = reference.gradients(own, weight.detach(), grid)
        own.copy_(found.input)
        sums.append(found.residual.flatten())
    return torch.cat(sums)


@or_else(_plain_rows)
def quantize_rows(rows: RowTable, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    first, count = rows.weights[0], len(rows.table)
    flat, table = first.new_empty(rows.size), first.new_empty(count, dtype=torch.float32) if scales is None else scales
    launch(
        step_programs.quantize_rows,
        count,
        first.detach(),
        flat,
        rows.table,
        table,
        FITS=scales is None,
        BLOCK=_ROW_BLOCK,
        num_warps=4,
    )
    return flat, table


@or_else(_plain_row_gradients)
def row_gradients(rows: RowTable, g: Tensor, scales: Tensor) -> Tensor:
    first, sums = rows.weights[0].detach(), torch.empty_like(scales)
    launch(step_programs.row_gradients, len(sums), first, g, rows.table, scales, sums, BLOCK=_ROW_BLOCK, num_warps=4)
    return sums


@or_else(lambda *_: False)
def advance(
    seen: Tensor, own: Tensor, kept: Sequence[Any], numbers: Any, moves: bool, symmetric: bool, anchors: Any = None
) -> bool:
    """Return whether it ran. With one thread for each range, none reads what another has written."""
    rules = {"MOVES": moves, "SYMMETRIC": symmetric, "BLOCK": 128, "num_warps": 4}
    tensors = own, *kept, anchors
    launch(step_programs.advance, -(-len(seen) // 128), seen, *tensors, len(seen), tuple(map(float, numbers)), **rules)
    return True
