"""GPTQ: round one weight after another, and let those still to come make up for each error.

The error D = weight - rounded costs tr(Dᵀ G D H). The input Hessian H is the second moment of the layer's inputs, and
the output Hessian G is that of the loss's gradient at its outputs. With H alone this is GPTQ (Frantar et al., 2022).
The feedback from row to row, which G steers, is YAQA's (Tseng et al., 2025).

Every model and every number type is rounded by ``gptq``, and all damping is set at the top of this file.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from qatkit.formats.types import NumberType
from qatkit.kernels.dispatch import rounding_loop
from qatkit.kernels.rounding import Search, Wave, Work


class Damping(NamedTuple):
    """What is added to each entry of a Hessian's diagonal: a share of the diagonal's median, and one of the entry.

    A Hessian from little data shows correlations that other data lacks. More damping trusts them less, and so brings
    the result closer to plain rounding. The usual mean would be no measure here, since a few outliers dominate it.
    """

    of_median: float
    of_entry: float


OUTPUT_DAMPING = Damping(0.1, 0.1)
"""For the output Hessian of a model that is no language model."""

EXPERT_DAMPING = Damping(0.2, 0.001)
"""For the input Hessian of an expert, which has been shrunk toward a prior already."""

GRADIENT_DAMPING = Damping(0.05, 0.001)
"""For the input Hessian of another model's layer, if half of it comes from gradients."""


def token_damping(tokens: float, inputs: int) -> Damping:
    """For the input Hessian of a language model's layer. The fewer tokens it has for each input, the more it gets."""
    scarcity = inputs / max(tokens, 1)
    return Damping(0.3 + 2 * scarcity, 0.02 + 1.2 * scarcity)


def ridge_damping(tokens: float, inputs: int) -> Damping:
    """For a least-squares fit of such a layer to the float model's outputs. With less, rare tokens get worse."""
    return Damping(*(1.5 * share for share in token_damping(tokens, inputs)))


def output_damping(tokens: float, side: int) -> Damping:
    """Likewise for the blocks of its output Hessian."""
    scarcity = side / max(tokens, 1)
    return Damping(0.3 + 3 * scarcity, 0.1 + 0.3 * scarcity)


def sample_damping(rows: int, inputs: int) -> Damping:
    """For an input Hessian from a sample of rows alone. The fewer there are for each input, the more it is damped."""
    return Damping(0.06 * (1 + 4 * inputs / rows), 0.001)


FIXED_BLOCK = 8
"""How many weights of a row the inner loop takes at a time where they have no blocks of their own."""

_TILE_HEIGHT, _TILE_WIDTH = 128, 256  # The inner loop works on tiles. Errors cross to the next by matrix products.
_STRIP = 1 << 20  # The elements of a Hessian that are moved at a time, unless that makes more than 32 strips.


class Cholesky(NamedTuple):
    """Damped Hessians, permuted by ``order``, as ``unit * spread @ diag(costs) @ spread.T``.

    Attributes:
        order: ``[count, n]``, the order in which the weights are rounded.
        spread: ``[count, n, n]``, unit upper triangles. Row i says how weight i's error moves the later ones.
        costs: ``[count, n]``, what a squared error costs once the later weights have made up for it.
    """

    order: Tensor
    spread: Tensor
    costs: Tensor
    unit: Tensor

    def whiten(self, x: Tensor) -> Tensor:
        """Return R⁻¹x, where RRᵀ is the Hessian and ``x`` is ``[count, n, columns]``."""
        x = x.take_along_dim(self.order.unsqueeze(2), 1)
        return torch.linalg.solve_triangular(self.spread, x, upper=True).div_(self._roots())

    def solve(self, whitened: Tensor) -> Tensor:
        """Return H⁻¹x, given ``whiten(x)``."""
        x = torch.linalg.solve_triangular(self.spread.mT, whitened / self._roots(), upper=False)
        return x.take_along_dim(self.order.argsort().unsqueeze(2), 1)

    def cost(self, errors: Tensor) -> Tensor:
        """Return dHdᵀ for each row d of ``[count, rows, n]``, in multiples of ``unit``."""
        left = errors.take_along_dim(self.order.unsqueeze(1), 2) @ self.spread
        return (left.square_() @ self.costs.unsqueeze(2))[..., 0]

    def _roots(self) -> Tensor:
        return self.costs.unsqueeze(2).sqrt() * self.unit.sqrt()


def factorize(hessians: Tensor, damping: Damping, block: int = 1) -> Cholesky:
    """Damp and factorize ``[count, n, n]``, which is overwritten. Each ``block`` of neighbours stays together.

    Beside ``hessians`` this needs the memory of the result, and a few strips of it.
    """
    diagonal = hessians.nan_to_num_(0, 0, 0).diagonal(dim1=1, dim2=2)
    unit = diagonal.amax(1).view(-1, 1, 1).clamp_min(1e-30)
    hessians /= unit
    median = diagonal.sort(1).values[:, diagonal.shape[1] // 2, None]  # CUDA has no deterministic median on an axis.
    diagonal += damping.of_median * median + damping.of_entry * diagonal + 1e-9
    factor, failed = hessians.new_empty(hessians.shape), hessians.new_empty(len(hessians), dtype=torch.int32)
    size = hessians.shape[1]
    strip = max(_STRIP // diagonal.numel(), -(-size // 32))
    while True:
        # The costliest weights go first, while the most are left to make up for them.
        in_blocks = diagonal.unflatten(1, (-1, block))
        blocks = in_blocks.sum(2).argsort(dim=1, descending=True, stable=True).unsqueeze(2)
        order = in_blocks.argsort(dim=2, descending=True, stable=True).take_along_dim(blocks, 1) + blocks * block
        # Factorizing in the reverse order turns Cholesky's lower triangle into the upper one.
        backwards = order.flatten(1).flip(1)
        for rows, part in zip(backwards.split(strip, 1), factor.split(strip, 1), strict=True):
            picked = hessians.gather(1, rows.unsqueeze(2).expand_as(part))
            torch.gather(picked, 2, backwards.unsqueeze(1).expand_as(part), out=part)
        # LAPACK's matrices are stored by columns, so it works in place on the transpose.
        torch.linalg.cholesky_ex(factor.mT, upper=True, out=(factor.mT, failed))
        if not failed.any():
            break
        diagonal += 0.1 * diagonal + 1e-5  # Rounding has made a Hessian of few rows indefinite, so damp it more.
    for top in range(0, (size + 1) // 2, strip):
        end = min(top + strip, (size + 1) // 2)
        upper, lower = factor[:, top:end], factor[:, size - end : size - top]
        upper[:], lower[:] = lower.flip(1, 2), upper.flip(1, 2)
    roots = factor.diagonal(dim1=1, dim2=2).clone()
    return Cholesky(order.flatten(1), factor.div_(roots.unsqueeze(1)), roots.square(), unit)


class FixedGrid(NamedTuple):
    """Each weight's step, and the least and the greatest code that it may get, with any zero point taken off."""

    step: Tensor
    lowest: Tensor
    highest: Tensor


class ScaleSearch(NamedTuple):
    """Has each of a number type's blocks get the best of some scales, at the moment when its turn comes.

    Attributes:
        candidates: ``[2, count]``, scales and shifts relative to the block's values.
        super_scales: ``[rows, blocks, 2]``, what each scale and shift must be a multiple of. Without them, both are
            float16.
    """

    candidates: Tensor
    super_scales: Tensor | None = None


def gptq(
    weight: Tensor,
    number: NumberType,
    grid: FixedGrid | ScaleSearch,
    inputs: Cholesky | None,
    outputs: Cholesky | None = None,
    pruned: Tensor | None = None,
    *,
    feedback: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return the codes of a float32 matrix with a row for each output, and each searched block's scale and shift.

    Args:
        grid: if it is fixed, its tensors broadcast to the weight, and the codes are float32.
        inputs: one input Hessian, or one for each group of a convolution. Without it a weight gets its nearest level.
        outputs: the square blocks along the diagonal of the output Hessian.
        pruned: the weights that have to get the level nearest to zero.
        feedback: without it, the input Hessian only says which errors count most in the choice of a scale.
    """
    (height, width), groups = weight.shape, 1 if inputs is None else len(inputs.order)
    costs = weight.new_ones(1, width) if inputs is None else inputs.costs
    if inputs is not None and not feedback:  # Then the order of the columns does not matter.
        costs, inputs = costs.gather(1, inputs.order.argsort()), None
    rows, columns = None, None if inputs is None else inputs.order
    side = 1 if outputs is None else outputs.order.shape[1]
    if outputs is not None:  # The first rows of all its blocks, then the second: one product then serves a tile of all.
        rows = outputs.order + torch.arange(0, height, side, device=weight.device).unsqueeze(1)
        rows = rows.view(groups, -1, side).mT.flatten()
    shape = (groups, side, height // groups // side)

    def arranged(matrix: Tensor, order: Tensor | None = columns) -> Tensor:
        return _permuted(matrix, rows, order).unflatten(0, shape).contiguous()

    fixed: list[Tensor | None] = [None] * 3
    block, search, tries, scales, super_scales, blocks = FIXED_BLOCK, Search(), None, None, None, None
    if isinstance(grid, FixedGrid):
        parts = [part.expand(height, width) for part in grid]
        fixed = [(arranged(part) if part.stride(1) else arranged(part[:, :1], None)).float() for part in parts]
    else:
        block, search = _search_rules(number)
        blocks = None if columns is None else columns[:, ::block] // block
        tries, scales = grid.candidates.to(weight).contiguous(), weight.new_empty(*shape, width // block, 2)
        super_scales = None if grid.super_scales is None else arranged(grid.super_scales.float(), blocks)
    weights = arranged(weight.detach().float())
    work = Work(
        weights,
        None if inputs is None and outputs is None else torch.zeros_like(weights),
        torch.empty_like(weights) if outputs is None else torch.zeros_like(weights),
        None if pruned is None else arranged(pruned.bool().expand(height, width)).view(torch.uint8),
        step=fixed[0],
        lowest=fixed[1],
        highest=fixed[2],
        scales=scales,
        super_scales=super_scales,
        costs=costs.float().contiguous(),
        inputs=None if inputs is None else inputs.spread.float().contiguous(),
        outputs=None if outputs is None else outputs.spread.float().unflatten(0, (groups, -1)).contiguous(),
        tries=tries,
        levels=number.levels,
        block=block,
        search=search,
    )
    _round_in_waves(work)
    codes = work.codes.flatten(0, 2)
    del work, weights
    back = [None if order is None else order.argsort() for order in (rows, columns, blocks)]
    if scales is None:
        return _permuted(codes, *back[:2]), weight.new_empty(height, 0, 2)
    codes = codes.to(torch.int8) if number.dtype(number.bits[0], True) == torch.int8 else codes
    codes = _permuted(codes, *back[:2]).to(number.dtype(number.bits[0], True))
    return codes, _permuted(scales.flatten(0, 2), back[0], back[2])


def _round_in_waves(work: Work) -> None:
    """Have the inner loop round each tile, and carry its errors to the tiles on its right and to those below it."""
    work.check()
    round_tiles, (_, side, _, width) = rounding_loop(work.weights), work.weights.shape
    for wave in _waves(work):
        round_tiles(work, wave)
        if work.own is None:
            continue
        for down, across in wave.places():
            if work.inputs is not None and across.stop < width:
                errors, later = work.weights[:, down, :, across], work.own[:, down, :, across.stop :]
                later.flatten(1, 2).baddbmm_(errors.flatten(1, 2), work.inputs[:, across, across.stop :])
            if work.outputs is not None and down.stop < side:
                for group, spread in enumerate(work.outputs):
                    own, below = work.own[group, down, :, across], work.codes[group, down.stop :, :, across]
                    below.transpose(0, 1).baddbmm_(spread[:, down, down.stop :].mT, own.transpose(0, 1))


def _waves(work: Work) -> Iterator[Wave]:
    """A tile needs those on its left and those above it, so the tiles of an anti-diagonal can be rounded at once."""
    _, side, _, length = work.weights.shape
    height, width = min(_TILE_HEIGHT, side), min(max(_TILE_WIDTH // work.block, 1) * work.block, length)
    bands, panels = -(-side // height), -(-length // width)
    if work.own is None:
        yield Wave(0, 0, panels, height, width)
        return
    for diagonal in range(bands + panels - 1):
        band = min(diagonal, bands - 1)
        first = diagonal - band
        yield Wave(band * height, first * width, min(band + 1, panels - first), height, width)


def _permuted(matrix: Tensor, rows: Tensor | None, columns: Tensor | None) -> Tensor:
    """Return ``matrix[rows]``, with the columns of each group of rows in that group's order. Either may be None."""
    if rows is not None:
        matrix = matrix.index_select(0, rows)
    if columns is None:
        return matrix
    in_groups = matrix.unflatten(0, (len(columns), -1))
    index = columns.reshape(len(columns), 1, -1, *[1] * (matrix.dim() - 2))
    return in_groups.gather(2, index.expand_as(in_groups)).flatten(0, 1)


def _search_rules(number: NumberType) -> tuple[int, Search]:
    """Describe a number type's blocks to the inner loop."""
    blocks = number.blocks
    assert blocks is not None
    limits = (*number.limits(number.bits[0], not blocks.shifts), *blocks.multipliers)
    return blocks.size, Search(limits, blocks.shifts, blocks.signs, blocks.mantissa)
