"""Better rounding and a corrected bias for one layer, as new values for the model's own tensors."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from qatkit.graph import folding
from qatkit.graph.engine import Engine
from qatkit.graph.frames import lookup
from qatkit.graph.weights import simulate_weight
from qatkit.kernels import reference
from qatkit.quantizers.quantizer import Quantizer
from qatkit.quantizers.rounding import Choice
from qatkit.tuning.layers import Layer

Rounder = Callable[..., Tensor]
"""Maps a ``Choice`` and the layer's ``rows`` to codes."""


def corrections(
    engine: Engine, layer: Layer, rounders: Sequence[Rounder], *, bias: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield tensors of the model, each with the values that it should get."""
    site, rows = layer.site, layer.rows
    quantizer = engine.quantizers[site.weights[0] or ""]
    affine = None if site.fold is None else folding.affine_of(engine.root, site.fold)
    original = layer.as_matrices(layer.weight.detach().float())

    def quantized(weight: Tensor) -> Tensor:
        return layer.as_matrices(simulate_weight(quantizer, quantizer._grid, weight, site.axis, affine).values.float())

    # The rows of a weight that several ops use are those of none of them.
    bias = bias and len(layer.biases) == 1 and (site.fold is not None or layer.biases[site.name] is not None)
    mean = rows.mean(1, keepdim=True)
    varying = rows - mean if bias else rows  # An error that is the same for all rows is the bias's to correct.
    candidates = [layer.weight.detach()]
    if getattr(quantizer.format, "type", "int") == "int":
        candidates += [_rounded(quantizer, layer, affine, partial(rounder, rows=varying)) for rounder in rounders]
    weight = candidates[0]
    if len(candidates) > 1:
        some = varying[:, :: -(-rows.shape[1] // 1024)]
        weight = min(candidates, key=lambda w: float((some @ (quantized(w) - original).mT).square().sum()))
        yield layer.weight, weight
    if not bias:
        return
    seen = rows
    for entry in (engine.quantizers[name] for name in site.inputs.values()):
        seen = rows if entry._follows or not entry._has_range() else entry(rows)
    drift = (quantized(weight) @ seen.mean(1)[..., None] - original @ mean.mT).flatten()
    if site.fold is not None:
        running_mean = lookup(engine.root, site.fold.mean)
        yield running_mean, running_mean + drift
    elif (own := layer.biases[site.name]) is not None:
        yield own, own - drift


def _rounded(quantizer: Quantizer, layer: Layer, affine: folding.Affine | None, rounder: Callable[[Choice], Tensor]) -> Tensor:
    """Return the weight on the levels that ``rounder`` chooses."""
    groups, shape, gain = quantizer._groups, layer.weight.shape, layer.weight.new_ones((), dtype=torch.float32)
    if affine is not None and not quantizer._commutes_with_fold:
        gain = folding.per_channel(folding.without_zeros(affine.gain), layer.weight, layer.site.axis)
    weight = layer.weight.detach().float() * gain
    grid = quantizer._grid(weight).map(lambda scales: groups.spread(scales.detach(), shape))
    position = weight / grid.scale
    lowest, highest = (torch.as_tensor(limit).to(position) for limit in reference.code_limits(grid))
    least, most = position.new_tensor(-torch.inf), position.new_tensor(torch.inf)
    if quantizer._follows:
        # The grid follows the extremes, so they stay where they are and no other weight may pass them.
        low, high = (groups.spread(end, shape) for end in groups.min_max(weight))
        low, high = low.clamp(max=0), high.clamp(min=0)
        if quantizer.format.symmetric and not quantizer._rule.full_range:
            high = torch.maximum(-low, high)
            low = -high
        fixed = ((weight == low) | (weight == high)) & ((weight != 0) | (low == high))
        least, most = (torch.where(fixed, weight, end) / grid.scale for end in (low, high))
        lowest, highest = least.round().clamp(lowest, highest), most.round().clamp(lowest, highest)
    choice = Choice(*(layer.as_matrices(part) for part in (position, grid.scale / gain.abs(), lowest, highest)))
    levels = layer.as_weight(rounder(choice)).clamp(least, most) * grid.scale / gain
    return torch.where(least == most, layer.weight.detach(), levels.to(layer.weight.dtype))
