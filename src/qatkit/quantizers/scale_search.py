"""Choosing the scales and the codes of a matrix whose scales are searched, in the form in which a file stores them."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from qatkit.formats.blocks import LARGEST_HALF, SMALLEST_HALF, BlockScales
from qatkit.formats.types import NumberType
from qatkit.quantizers.gptq import Cholesky, FixedGrid, ScaleSearch, gptq

# Elements of independent rows that are worked on at once. A GPU needs many rows, since each is a long chain of steps.
_CHUNK, _GPU_CHUNK = 1 << 22, 1 << 27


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
    factorized in the type's blocks. Several of them belong to as many matrices, one below another, which a GPU then
    rounds side by side. Only a chunk of the rows is in float32 at a time, made of whole blocks of the output Hessian.
    """
    side = 1 if outputs is None else outputs.order.shape[1]
    stacked = inputs is not None and len(inputs.order) > 1
    unit = len(weight) // len(inputs.order) if inputs is not None and stacked else side
    count = max(1, (_GPU_CHUNK if weight.is_cuda else _CHUNK) // weight.shape[1] // unit) * unit
    parts = []
    for top in range(0, len(weight), count):
        rows = slice(top, top + count)
        part = weight[rows].detach().to(torch.float32, copy=True).nan_to_num_(0, 0, 0)
        factors = _of_rows(inputs, rows, unit) if stacked else inputs, _of_rows(outputs, rows, side)
        parts.append(_round(part, number, *factors, None if pruned is None else pruned[rows]))
    return concatenated(parts)


def _of_rows(factors: Cholesky | None, rows: slice, each: int) -> Cholesky | None:
    return None if factors is None else Cholesky(*(part[rows.start // each : rows.stop // each] for part in factors))


def concatenated(parts: list[Rounded]) -> Rounded:
    """Put rounded matrices one below another."""
    return Rounded(torch.cat([part.levels for part in parts]), BlockScales.concatenated(part.scales for part in parts))


def _round(
    weight: Tensor, number: NumberType, inputs: Cholesky | None, outputs: Cholesky | None, pruned: Tensor | None
) -> Rounded:
    blocks, bits = number.blocks, number.bits[0]
    assert blocks is not None
    if blocks.whole_rows:
        fixed = _row_scales(weight, number, inputs)
        grid = FixedGrid(fixed.super_scales.float()[..., 0], *map(weight.new_ones(()).mul, number.limits(bits, True)))
        return Rounded(gptq(weight, number, grid, inputs, outputs, pruned)[0].to(number.dtype(bits, True)), fixed)
    search, parts = ScaleSearch(_candidates_on(number, weight.device)), 1 + blocks.shifts
    if blocks.group == 1:
        levels, scales = gptq(weight, number, search, inputs, outputs, pruned)
        return Rounded(levels, BlockScales(scales[..., :parts].half()))
    # The scales of a group are multiples of one super-scale. So first find each block's best scale, were it free.
    capped = inputs and inputs._replace(costs=inputs.costs.clamp_max(10 * inputs.costs.mean(1, True)))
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


@functools.lru_cache(64)
def _candidates_on(number: NumberType, device: torch.device) -> Tensor:
    return _candidates(number).contiguous().to(device)  # Such a copy waits for all that a GPU has yet to do.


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
    costs = weight.new_ones(1, weight.shape[1]) if inputs is None else inputs.costs.gather(1, inputs.order.argsort())
    errors = []
    for scale in tries.unbind(2):
        squares = (weight / scale).round_().clamp_(low, high).mul_(scale).sub_(weight).square_()
        errors.append((squares.unflatten(0, (len(costs), -1)) @ costs.unsqueeze(2)).flatten())
    return BlockScales(tries.take_along_dim(torch.stack(errors, 1).argmin(1).view(-1, 1, 1), 2).half())
