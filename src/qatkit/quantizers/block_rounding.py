"""Choosing the codes and the scales of a matrix whose scales are searched.

The error D = weight - rounded costs tr(Dᵀ G D H), where H is the second moment of the layer's inputs and G that of the
loss's gradient at its outputs. Weights are rounded in turn, and those still to come make up for each error. With H
alone that is GPTQ (Frantar et al., 2022); the feedback from row to row is YAQA's (Tseng et al., 2025).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from qatkit.formats.blocks import LARGEST_HALF, SMALLEST_HALF, BlockScales
from qatkit.formats.types import NumberType

_HEIGHT, _WIDTH = 64, 256  # Of a tile. Errors cross from tile to tile by matrix products.
RUN = 8  # Of the blocks in which a row with one scale is walked. Its length has to be a multiple.
_CHUNK = 1 << 22  # Elements of independent rows that are worked on at once.


class Feedback(NamedTuple):
    """A moment, permuted by ``order``, as ``spread @ diag(costs) @ spread.T`` with ``spread`` a unit upper triangle."""

    order: Tensor
    spread: Tensor
    costs: Tensor

    @staticmethod
    def of(moment: Tensor, block: int = 1) -> "Feedback":
        """Factor positive definite matrices. The costliest go first, while most are left to make up, block by block."""
        energy = moment.diagonal(dim1=-2, dim2=-1).unflatten(-1, (-1, block))
        blocks = energy.sum(-1).argsort(dim=-1, descending=True, stable=True).unsqueeze(-1)
        order = energy.argsort(dim=-1, descending=True, stable=True).take_along_dim(blocks, -2) + blocks * block
        # Backwards, which turns Cholesky's lower triangle into the upper one.
        backwards = order.flatten(-2).flip(-1)
        moment = moment.gather(-2, backwards.unsqueeze(-1).expand_as(moment))
        moment = moment.gather(-1, backwards.unsqueeze(-2).expand_as(moment))
        moment = torch.linalg.cholesky(moment)
        moment = moment.flip(-2, -1)
        roots = moment.diagonal(dim1=-2, dim2=-1).clone()
        return Feedback(order.flatten(-2), moment.div_(roots.unsqueeze(-2)), roots.square())

    @staticmethod
    def damped(moment: Tensor, damping: tuple[float, float], block: int = 1) -> "Feedback":
        """Overwrite ``moment``, whose diagonal gets ``damping`` times its median and times itself, and factor it."""
        moment.nan_to_num_(0, 0, 0)
        energy = moment.diagonal(dim1=-2, dim2=-1)
        moment /= energy.amax(-1)[..., None, None].clamp_min(1e-30)
        median = energy.sort(-1).values[
            ..., energy.shape[-1] // 2, None
        ]  # CUDA has no deterministic median on an axis.
        energy += damping[0] * median + damping[1] * energy + 1e-9
        while True:
            try:
                return Feedback.of(moment, block)
            except torch.linalg.LinAlgError:  # Rounding has made a moment of few rows indefinite.
                energy += 0.1 * energy + 1e-5


class Rounded(NamedTuple):
    """A matrix as levels of a byte and their scales."""

    levels: Tensor
    scales: BlockScales

    def values(self) -> Tensor:
        return self.scales.values(self.levels)


def _tries(number: NumberType) -> Tensor:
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


def round_blocks(
    weight: Tensor,
    number: NumberType,
    inputs: Feedback | None = None,
    outputs: Feedback | None = None,
    pruned: Tensor | None = None,
) -> Rounded:
    """Round a matrix that has a row for each output. Without feedback each weight gets its nearest level.

    Args:
        inputs: from H, in the type's blocks.
        outputs: from the square blocks along the diagonal of G.
        pruned: the weights that have to get the level nearest to zero.
    """
    rows = len(weight) if outputs is not None else max(1, _CHUNK // weight.shape[1] // _HEIGHT) * _HEIGHT
    masks = [None] * len(weight) if pruned is None else pruned.split(rows)
    parts = [
        _round(part.detach().float().nan_to_num(0, 0, 0), number, inputs, outputs, mask)
        for part, mask in zip(weight.split(rows), masks, strict=False)
    ]
    units, multipliers = zip(*(part.scales for part in parts), strict=True)
    scales = BlockScales(torch.cat(units), None if multipliers[0] is None else torch.cat(multipliers))
    return Rounded(torch.cat([part.levels for part in parts]), scales)


def round_steps(
    positions: Tensor, number: NumberType, inputs: Feedback, outputs: Feedback | None, pruned: Tensor | None
) -> Tensor:
    """Return the levels of a matrix that is given in steps of scales that are settled."""
    assert number.blocks is not None
    runs = number._replace(blocks=number.blocks._replace(size=RUN))
    ones = positions.new_ones(()).expand(len(positions), positions.shape[1] // RUN, 2)
    return _walk(positions, runs, inputs, outputs, pruned, ones)[0]


def _round(
    weight: Tensor, number: NumberType, inputs: Feedback | None, outputs: Feedback | None, pruned: Tensor | None
) -> Rounded:
    blocks = number.blocks
    assert blocks is not None
    parts = 1 + blocks.shifts
    if blocks.whole_rows:
        fixed = _row_scales(weight, number, inputs)
        runs = number._replace(blocks=blocks._replace(size=RUN))
        each = fixed.units.float().expand(-1, weight.shape[1] // RUN, 2)
        return Rounded(_walk(weight, runs, inputs, outputs, pruned, each)[0], fixed)
    if blocks.group == 1:
        levels, scales = _walk(weight, number, inputs, outputs, pruned, None)
        return Rounded(levels, BlockScales(scales[..., :parts].half()))
    # The block with the greatest scale, were each free, gets the greatest multiplier. Shifts can only be negative.
    free = _walk(weight, number, inputs, None, pruned, None, feeds_back=False)[1].unflatten(1, (-1, blocks.group))
    least, most = blocks.multipliers
    peak = free[..., 0].take_along_dim(free[..., 0].abs().argmax(2, True), 2)[..., 0]
    units = torch.stack([peak / (least or most), free[..., 1].amin(2).clamp_max(-SMALLEST_HALF) / most], 2)
    units = units.abs().clamp(SMALLEST_HALF, LARGEST_HALF).copysign(units).half()
    each = units.float().repeat_interleave(blocks.group, 1)
    levels, scales = _walk(weight, number, inputs, outputs, pruned, each)
    return Rounded(levels, BlockScales(units[..., :parts].clone(), (scales / each)[..., :parts].round().to(torch.int8)))


def _row_scales(weight: Tensor, number: NumberType, inputs: Feedback | None) -> BlockScales:
    """Return one scale for each row. Under 8 bits it may clip."""
    assert number.blocks is not None
    low, high = number.limits(number.bits[0], True)
    peaks = BlockScales((weight.abs().amax(1) / high).clamp_min(SMALLEST_HALF).view(-1, 1, 1))
    offsets = torch.linspace(0, -0.9, 16 if number.bits[0] < 8 else 1, device=weight.device)
    tries = peaks.moved(offsets, number.blocks.mantissa).units
    costs = weight.new_ones(weight.shape[1]) if inputs is None else inputs.costs[inputs.order.argsort()]
    errors = [
        ((weight / scale).round().clamp(low, high) * scale - weight).square() @ costs for scale in tries.unbind(2)
    ]
    return BlockScales(tries.take_along_dim(torch.stack(errors, 1).argmin(1).view(-1, 1, 1), 2).half())


def _walk(
    weight: Tensor,
    number: NumberType,
    inputs: Feedback | None,
    outputs: Feedback | None,
    pruned: Tensor | None,
    units: Tensor | None,
    *,
    feeds_back: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return the levels, and each block's scale and shift."""
    from qatkit.kernels.cpu.rounding import round_tile

    blocks, device = number.blocks, weight.device
    assert blocks is not None
    size, (height, width) = blocks.size, weight.shape
    rows = torch.arange(height, device=device).view(-1, 1 if outputs is None else outputs.order.shape[1])
    rows = rows if outputs is None else rows.take_along_dim(outputs.order, 1)
    columns = torch.arange(width, device=device) if inputs is None else inputs.order
    costs = weight.new_ones(width) if inputs is None else inputs.costs
    spread = inputs.spread if inputs is not None and feeds_back else None
    if inputs is not None and not feeds_back:
        costs = costs.clamp_max(10 * costs.mean())
    weight, pruned = (None if t is None else t[rows][..., columns] for t in (weight, pruned))  # type: ignore[assignment]
    block_order = columns[::size] // size
    units = None if units is None else units[rows][:, :, block_order]
    levels = torch.empty_like(weight, dtype=number.dtype(number.bits[0], True))
    scales, misses = weight.new_empty(*rows.shape, width // size, 2), torch.empty_like(weight)
    tries = _tries(number) if units is None or blocks.group > 1 else torch.ones(2, RUN)
    limits = (*number.limits(number.bits[0], not blocks.shifts), *blocks.multipliers)
    for left in range(0, width, _WIDTH):
        across, in_blocks = slice(left, left + _WIDTH), slice(left // size, (left + _WIDTH) // size)
        panel = weight[..., across]
        own = torch.zeros_like(panel) if spread is None else misses[..., :left] @ spread[:left, across]
        for top in range(0, rows.shape[1], _HEIGHT):
            down = slice(top, top + _HEIGHT)
            others = torch.zeros_like(own) if outputs is None else outputs.spread[:, :top, down].mT @ own[:, :top]
            levels[:, down, across], scales[:, down, in_blocks], own[:, down] = round_tile(
                panel[:, down],
                own[:, down],
                others,
                block=size,
                levels=number.levels,
                limits=limits,
                shifts=blocks.shifts,
                signs=blocks.signs,
                mantissa=blocks.mantissa,
                tries=tries,
                costs=costs[across],
                kept=None if pruned is None else pruned[:, down, across],
                inputs=None if spread is None else spread[across, across],
                outputs=None if outputs is None else outputs.spread[:, down, down],
                units=None if units is None else units[:, down, in_blocks],
            )
        if spread is not None:
            scale, shift = scales[:, :, in_blocks].unsqueeze(3).unbind(4)
            values = levels[..., across].float().unflatten(2, (-1, size)) * scale + shift
            misses[..., across] = panel - values.flatten(2)
    back = rows.flatten().argsort()
    return levels.flatten(0, 1)[back][:, columns.argsort()], scales.flatten(0, 1)[back][:, block_order.argsort()]
