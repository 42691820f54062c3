"""A layer's quantizer as the grid that a rounding method works on, and the method's codes as a weight again."""

from collections.abc import Callable

import torch
from torch import Tensor

from qatkit.formats.format import rule_of
from qatkit.formats.groups import Pairs
from qatkit.formats.types import SMALLEST_SCALE
from qatkit.kernels import reference
from qatkit.quantizers.gptq import FixedGrid
from qatkit.quantizers.quantizer import Quantizer
from qatkit.run import folding
from qatkit.tuning.layers import Layer
from qatkit.tuning.pruning import off_zero

Method = Callable[[Tensor, FixedGrid], Tensor]
"""Takes any chunk of a layer's outputs and its grid, as ``[groups, outputs, inputs]``."""

_FACTORS = (1.0, 0.87, 1.15, 1.32, 1.52)  # On a scale. Making up for errors needs room, so most scales grow.


class LayerGrid:
    """The levels that each of a layer's weights may take: with a folded batch norm, a dynamic range and pruning."""

    def __init__(
        self, layer: Layer, quantizer: Quantizer, affine: folding.Affine | None, pruned: Tensor | None
    ) -> None:
        self.layer, self.quantizer, self.pruned, self.stored = layer, quantizer, pruned, layer.weight.detach()
        self.folded, self.gains = self.stored.float(), self.stored.new_ones((), dtype=torch.float32)
        if affine is not None and not quantizer.commutes_with_fold:
            self.gains = folding.per_channel(folding.without_zeros(affine.gain), self.stored, layer.site.axis)
            self.folded = self.folded * self.gains
        self.scales = quantizer.grid(self.folded)
        self.extremes = quantizer.groups.min_max(self.folded) if quantizer.dynamic else ()

    def search_scales(self, cost: Method) -> None:
        """Give each output channel the scale with the least ``cost``. The quantizer keeps a range for each."""
        quantizer = self.quantizer
        if quantizer.frozen:
            return
        weight, grid, _ = self._chunk(slice(None))
        costs = torch.stack([cost(weight, grid._replace(step=grid.step * factor)).flatten() for factor in _FACTORS])
        quantizer.set_range(*(quantizer.range().ends * costs.new_tensor(_FACTORS)[costs.argmin(0), None]).unbind(1))
        self.scales = quantizer.grid(self.folded)

    def rounded(self, codes: Method) -> Tensor:
        """Return the weight on the levels that ``codes`` chooses."""
        result = torch.empty_like(self.stored)
        for chunk in self.layer.chunks():
            weight, grid, as_weight = self._chunk(chunk)
            self.layer.part(result, chunk).copy_(as_weight(codes(weight, grid)))
            del weight, grid, as_weight  # The next chunk needs their memory.
        return result

    def _chunk(self, chunk: slice) -> tuple[Tensor, FixedGrid, Callable[[Tensor], Tensor]]:
        """Return some outputs' weights, their grid, and the function from their codes to the values to store."""
        layer, groups = self.layer, self.quantizer.groups
        folded, gain, stored = (layer.part(whole, chunk) for whole in (self.folded, self.gains, self.stored))

        def spread(scales: Tensor) -> Tensor:
            if groups.block is not None and groups.axis != layer.site.axis:
                return groups.expand(layer.part(scales.detach(), chunk), folded.shape)
            return layer.part(groups.expand(scales.detach(), self.folded.shape), chunk)

        grid = self.scales.map(spread)
        scale = grid.output_step.clamp_min(SMALLEST_SCALE)
        step = scale / gain
        lowest, highest = (torch.as_tensor(limit).to(folded) for limit in reference.code_limits(grid))
        least, most = folded.new_full((), -torch.inf), folded.new_full((), torch.inf)
        if self.extremes:
            least, most = (end / scale for end in self._within_extremes(folded, *map(spread, self.extremes)))
        if self.pruned is not None:
            least, most = (torch.where(layer.part(self.pruned, chunk), 0, end) for end in (least, most))
        bounds = least.round().clamp(lowest, highest), most.round().clamp(lowest, highest)

        def as_weight(codes: Tensor) -> Tensor:
            levels = layer.as_weight(codes).clamp(least, most).mul_(scale).div_(gain)
            return torch.where(least == most, stored, off_zero(levels, step, stored))

        weight, *parts = (layer.as_matrices(part.expand_as(folded)) for part in (stored.float(), step, *bounds))
        return weight, FixedGrid(*parts), as_weight

    def _within_extremes(self, weight: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """Return each weight's bounds. A dynamic grid follows the extremes, so they stay, and none may pass them."""
        low, high, format = low.clamp(max=0), high.clamp(min=0), self.quantizer.format
        if format.symmetric and not rule_of(format).full_range:
            high = torch.maximum(-low, high)
            low = -high
        fixed = ((weight == low) | (weight == high)) & ((weight != 0) | (low == high))
        if isinstance(groups := self.quantizer.groups, Pairs):
            down, up = groups.room(weight, high)
            low, high = torch.maximum(low, weight - down), torch.minimum(high, weight + up)
        return torch.where(fixed, weight, low), torch.where(fixed, weight, high)
