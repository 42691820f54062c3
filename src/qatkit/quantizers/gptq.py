"""GPTQ: round one weight after another, and let those still to come make up for each error.

The error D = weight - rounded costs tr(Dᵀ G D H). The input Hessian H is the second moment of the layer's inputs, and
the output Hessian G is that of the loss's gradient at its outputs. With H alone this is GPTQ (Frantar et al., 2022).
The feedback from row to row, which G steers, is YAQA's (Tseng et al., 2025).

Every model and every number type is rounded by ``gptq``, and all damping is set at the top of this file.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatkit.formats.types import NumberType


class Damping(NamedTuple):
    """What is added to each entry of a Hessian's diagonal: a share of the diagonal's median, and one of the entry.

    A Hessian from little data shows correlations that other data lacks. More damping trusts them less, and so brings
    the result closer to plain rounding. The usual mean would be no measure here, since a few outliers dominate it.
    """

    of_median: float
    of_entry: float


OUTPUT_DAMPING = Damping(0.1, 0.1)
"""For every output Hessian."""

TOKEN_DAMPING = Damping(0.2, 0.001)
"""For the input Hessian of a language model's layer, which is summed over all tokens."""

GRADIENT_DAMPING = Damping(0.05, 0.001)
"""For the input Hessian of another model's layer, if half of it comes from gradients."""


def sample_damping(rows: int, inputs: int) -> Damping:
    """For an input Hessian from a sample of rows alone. The fewer there are for each input, the more it is damped."""
    return Damping(0.06 * (1 + 4 * inputs / rows), 0.001)


FIXED_BLOCK = 8
"""How many weights of a row the inner loop takes at a time where they have no blocks of their own."""

TILE_HEIGHT, _TILE_WIDTH = 64, 256  # The inner loop works on a tile. Errors cross to the next by matrix products.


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
    """Damp and factorize ``[count, n, n]``, which is overwritten. Each ``block`` of neighbours stays together."""
    diagonal = hessians.nan_to_num_(0, 0, 0).diagonal(dim1=1, dim2=2)
    unit = diagonal.amax(1).view(-1, 1, 1).clamp_min(1e-30)
    hessians /= unit
    median = diagonal.sort(1).values[:, diagonal.shape[1] // 2, None]  # CUDA has no deterministic median on an axis.
    diagonal += damping.of_median * median + damping.of_entry * diagonal + 1e-9
    while True:
        # The costliest weights go first, while the most are left to make up for them.
        in_blocks = diagonal.unflatten(1, (-1, block))
        blocks = in_blocks.sum(2).argsort(dim=1, descending=True, stable=True).unsqueeze(2)
        order = in_blocks.argsort(dim=2, descending=True, stable=True).take_along_dim(blocks, 1) + blocks * block
        # Factorizing in the reverse order turns Cholesky's lower triangle into the upper one.
        backwards = order.flatten(1).flip(1)
        factor = hessians.gather(1, backwards.unsqueeze(2).expand_as(hessians))
        factor = factor.gather(2, backwards.unsqueeze(1).expand_as(hessians))
        try:
            factor = torch.linalg.cholesky(factor)
        except torch.linalg.LinAlgError:  # Rounding has made a Hessian of few rows indefinite, so damp it more.
            diagonal += 0.1 * diagonal + 1e-5
            continue
        factor = factor.flip(1, 2)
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
    from qatkit.kernels.cpu.rounding import round_tile  # Importing the compiler takes long.

    (height, width), device = weight.shape, weight.device
    rows = torch.arange(height, device=device).view(-1, 1 if outputs is None else outputs.order.shape[1])
    rows = rows if outputs is None else rows.take_along_dim(outputs.order, 1)
    columns = torch.arange(width, device=device)[None] if inputs is None else inputs.order
    costs = weight.new_ones(1, width) if inputs is None else inputs.costs
    spread = inputs.spread if inputs is not None and feedback else None

    def in_order(matrix: Tensor) -> Tensor:
        return _permuted(matrix.expand(height, width), rows, columns)

    weight, pruned = in_order(weight), None if pruned is None else in_order(pruned)
    options: dict[str, Any] = {"levels": number.levels, "block": FIXED_BLOCK}
    if isinstance(grid, FixedGrid):
        fixed, super_scales, codes, blocks = [*map(in_order, grid)], None, torch.empty_like(weight), columns[:, :0]
    else:
        options |= _search_options(number, grid)
        blocks = columns[:, :: options["block"]] // options["block"]
        fixed, super_scales = [], None if grid.super_scales is None else grid.super_scales[rows][:, :, blocks[0]]
        codes = torch.empty_like(weight, dtype=number.dtype(number.bits[0], True))
    scales, errors = weight.new_empty(*rows.shape, blocks.shape[1], 2), weight.new_empty(weight.shape)
    for left in range(0, width, _TILE_WIDTH):
        across = slice(left, left + _TILE_WIDTH)
        its_blocks = slice(left // options["block"], (left + _TILE_WIDTH) // options["block"])
        # What each row's earlier errors ask of this panel of columns; below, what the earlier rows ask of a tile.
        own = torch.zeros_like(weight[..., across])
        if spread is not None:
            own = (errors.view(len(spread), -1, width)[..., :left] @ spread[:, :left, across]).view_as(own)
        for top in range(0, rows.shape[1], TILE_HEIGHT):
            down = slice(top, top + TILE_HEIGHT)
            tile = (slice(None), down, across)
            others = torch.zeros_like(own) if outputs is None else outputs.spread[:, :top, down].mT @ own[:, :top]
            codes[tile], found, errors[tile], own[:, down] = round_tile(
                weight[tile],
                own[:, down],
                others,
                costs=costs[:, across],
                pruned=None if pruned is None else pruned[tile],
                inputs=None if spread is None else spread[:, across, across],
                outputs=None if outputs is None else outputs.spread[:, down, down],
                grid=torch.stack([part[tile] for part in fixed]) if fixed else None,
                super_scales=None if super_scales is None else super_scales[:, down, its_blocks],
                **options,
            )
            if not fixed:
                scales[:, down, its_blocks] = found
    back = rows.flatten().argsort()
    return _permuted(codes.flatten(0, 1), back, columns.argsort()), scales.flatten(0, 1)[back][:, blocks[0].argsort()]


def _permuted(matrix: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return ``matrix[rows]``, with the columns of each group of rows in that group's order."""
    if matrix.stride(1) == 0:  # Its columns are all the same, and need no memory.
        return matrix[:, :1][rows].expand(*rows.shape, matrix.shape[1])
    if len(columns) == 1:
        return matrix[rows][..., columns[0]]
    in_groups = matrix[rows].reshape(len(columns), -1, matrix.shape[1])
    return in_groups.take_along_dim(columns.unsqueeze(1), 2).reshape(*rows.shape, -1)


def _search_options(number: NumberType, search: ScaleSearch) -> dict[str, Any]:
    """Describe a number type's blocks to the inner loop."""
    blocks = number.blocks
    assert blocks is not None
    limits = (*number.limits(number.bits[0], not blocks.shifts), *blocks.multipliers)
    storage = {"shifts": blocks.shifts, "signs": blocks.signs, "mantissa": blocks.mantissa}
    return {"block": blocks.size, "tries": search.candidates, "limits": limits, **storage}
