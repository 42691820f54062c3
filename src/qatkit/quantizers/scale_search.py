"""Choosing the scales and the codes of a matrix whose scales are searched, in the form in which a file stores them."""

from typing import NamedTuple

import torch
from torch import Tensor

from qatkit.formats.blocks import LARGEST_HALF, SMALLEST_HALF, BlockScales
from qatkit.formats.types import NumberType
from qatkit.quantizers.gptq import TILE_HEIGHT, Cholesky, FixedGrid, ScaleSearch, gptq

_CHUNK = 1 << 22  # Elements of independent rows that are worked on at once.


class Rounded(NamedTuple):
    """A matrix as levels of a byte and their scales."""

    levels: Tensor
    scales: BlockScales

    def values(self) -> Tensor:
        return self.scales.values(self.levels)

    def rows(self, some: Tensor | slice) -> "Rounded":
        return Rounded(self.levels[some], self.scales.rows(some))


def round_blocks(
    weight: Tensor,
    number: NumberType,
    inputs: Cholesky | None = None,
    outputs: Cholesky | None = None,
    pruned: Tensor | None = None,
) -> Rounded:
    """Round a matrix that has a row for each output. The arguments are those of ``gptq``.

    Without Hessians only the scales are searched, and each weight gets its nearest level. An input Hessian has to be
    factorized in the type's blocks.
    """
    rows = len(weight) if outputs is not None else max(1, _CHUNK // weight.shape[1] // TILE_HEIGHT) * TILE_HEIGHT
    masks = [None] * len(weight) if pruned is None else pruned.split(rows)
    parts = [
        _round(part.detach().float().nan_to_num(0, 0, 0), number, inputs, outputs, mask)
        for part, mask in zip(weight.split(rows), masks, strict=False)
    ]
    return concatenated(parts)


def concatenated(parts: list[Rounded]) -> Rounded:
    """Put rounded matrices one below another."""
    super_scales, multipliers = zip(*(part.scales for part in parts), strict=True)
    scales = BlockScales(torch.cat(super_scales), None if multipliers[0] is None else torch.cat(multipliers))
    return Rounded(torch.cat([part.levels for part in parts]), scales)


def _round(
    weight: Tensor, number: NumberType, inputs: Cholesky | None, outputs: Cholesky | None, pruned: Tensor | None
) -> Rounded:
    blocks, bits = number.blocks, number.bits[0]
    assert blocks is not None
    if blocks.whole_rows:
        fixed = _row_scales(weight, number, inputs)
        grid = FixedGrid(fixed.super_scales.float()[..., 0], *map(weight.new_ones(()).mul, number.limits(bits, True)))
        return Rounded(gptq(weight, number, grid, inputs, outputs, pruned)[0].to(number.dtype(bits, True)), fixed)
    search, parts = ScaleSearch(_candidates(number)), 1 + blocks.shifts
    if blocks.group == 1:
        levels, scales = gptq(weight, number, search, inputs, outputs, pruned)
        return Rounded(levels, BlockScales(scales[..., :parts].half()))
    # The scales of a group are multiples of one super-scale. So first find each block's best scale, were it free.
    capped = None if inputs is None else inputs._replace(costs=inputs.costs.clamp_max(10 * inputs.costs.mean()))
    free = gptq(weight, number, search, capped, None, pruned, feedback=False)[1].unflatten(1, (-1, blocks.group))
    # The block with the greatest of those gets the greatest multiplier. Shifts can only be negative.
    least, most = blocks.multipliers
    peak = free[..., 0].take_along_dim(free[..., 0].abs().argmax(2, True), 2)[..., 0]
    super_scales = torch.stack([peak / (least or most), free[..., 1].amin(2).clamp_max(-SMALLEST_HALF) / most], 2)
    super_scales = super_scales.abs().clamp(SMALLEST_HALF, LARGEST_HALF).copysign(super_scales).half()
    each = super_scales.float().repeat_interleave(blocks.group, 1)
    levels, scales = gptq(weight, number, search._replace(super_scales=each), inputs, outputs, pruned)
    return Rounded(
        levels, BlockScales(super_scales[..., :parts].clone(), (scales / each)[..., :parts].round().to(torch.int8))
    )


def _candidates(number: NumberType) -> Tensor:
    """Return the candidates for a block's scale and shift, from some that clip to some that leave levels unused."""
    assert number.blocks is not None
    low, high = number.limits(number.bits[0], not number.blocks.shifts)
    if number.levels == "e2m1":  # Its levels thin out toward the ends, so the peak may be better off at 4, or at 3.
        return 1 / torch.linspace(3, 7.5, 24 if number.blocks.mantissa else 8).expand(2, -1)
    step = (high - low) / (2 ** number.bits[0] - 1)
    if number.blocks.shifts:
        cuts = torch.cartesian_prod(torch.linspace(-0.3, 0.7, 7), torch.linspace(-0.3, 0.7, 7))[1:]
        steps = high + cuts.sum(1)
        return torch.stack([1 / steps, cuts[:, 0] / steps])
    room = min(0.15 * high, 8 * step)
    ends = torch.cat([torch.linspace(low - 1.5 * step, low + room, 21), torch.linspace(high - room, high + step, 10)])
    return 1 / torch.cat([torch.tensor([float(low)]), ends]).expand(2, -1)


def _row_scales(weight: Tensor, number: NumberType, inputs: Cholesky | None) -> BlockScales:
    """Return one scale for each row. Under 8 bits it may clip."""
    assert number.blocks is not None
    low, high = number.limits(number.bits[0], True)
    peaks = BlockScales((weight.abs().amax(1) / high).clamp_min(SMALLEST_HALF).view(-1, 1, 1))
    offsets = torch.linspace(0, -0.9, 16 if number.bits[0] < 8 else 1, device=weight.device)
    tries = peaks.moved(offsets, number.blocks.mantissa).super_scales
    costs = weight.new_ones(weight.shape[1]) if inputs is None else inputs.costs[0, inputs.order[0].argsort()]
    errors = [
        ((weight / scale).round().clamp(low, high) * scale - weight).square() @ costs for scale in tries.unbind(2)
    ]
    return BlockScales(tries.take_along_dim(torch.stack(errors, 1).argmin(1).view(-1, 1, 1), 2).half())
