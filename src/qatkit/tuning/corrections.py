"""Better rounding and a corrected bias for one layer."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qatkit.formats.format import rule_of, type_of
from qatkit.formats.types import SMALLEST_SCALE
from qatkit.kernels import reference
from qatkit.quantizers.quantizer import Quantizer
from qatkit.quantizers.rounding import Choice, Rows
from qatkit.recording.frames import lookup
from qatkit.run import folding
from qatkit.run.engine import Engine
from qatkit.run.runner import Runner
from qatkit.run.simulation import SIMULATE
from qatkit.run.weights import simulate_weight
from qatkit.tuning.layers import Layer

Rounder = Callable[[Choice, Rows], Tensor]
_JUDGED_ROWS = 512
_OUTLYING = 4  # Times the upper quartile of the rows' squared errors.


def correct(engine: Engine, layer: Layer, rows: Rows, rounders: Sequence[Rounder], *, bias: bool) -> None:
    """Give the layer the best of the roundings, its present one included, then take out the mean error."""
    site, quantizer = layer.site, engine.quantizers[layer.name]
    affine = None if site.fold is None else folding.affine_of(engine.root, site.fold)
    rows = _without_outliers(rows) if site.inputs and site.kind != "conv" else rows
    original = layer.as_matrices(layer.weight.float()).clone()

    def values(weight: Tensor) -> Tensor:
        simulated = simulate_weight(Runner(engine, SIMULATE, False), quantizer, weight, site.axis, affine)
        return layer.as_matrices(simulated.values.float())

    offset = layer.biases[0] if site.fold is None else lookup(engine.root, site.fold.mean)
    # The rows of a weight that several ops use are those of none of them.
    bias = bias and offset is not None and len(layer.biases) == 1
    means = Rows(*(part.mean(1, keepdim=True) for part in rows))
    if rounders and type_of(quantizer.format).is_integer:
        if bias:  # An error that is the same for all rows is the bias's to correct.
            rows = Rows(*(part - mean for part, mean in zip(rows, means, strict=True)))
        some = slice(None, None, -(-rows.exact.shape[1] // _JUDGED_ROWS))
        candidates = [layer.weight, *(_rounded(quantizer, layer, affine, rounder, rows) for rounder in rounders)]
        layer.weight.copy_(min(candidates, key=lambda w: float(rows.errors(values(w), original, some).square().sum())))
    if bias and offset is not None:
        drift = means.errors(values(layer.weight), original, slice(None)).flatten().nan_to_num(0, 0, 0)
        offset.add_(drift.to(offset.dtype), alpha=-1 if site.fold is None else 1)


def _without_outliers(rows: Rows) -> Rows:
    """Leave uncorrected the few tokens whose huge values were clipped: making up for them would harm all the others."""
    errors = (rows.quantized - rows.exact).square_().sum((0, 2))
    usual = errors <= _OUTLYING * errors.quantile(0.75)
    return rows._replace(quantized=torch.where(usual[:, None], rows.quantized, rows.exact))


def _rounded(quantizer: Quantizer, layer: Layer, affine: folding.Affine | None, rounder: Rounder, rows: Rows) -> Tensor:
    """Return the weight on the levels that ``rounder`` chooses."""
    groups, shape, gain = quantizer.groups, layer.weight.shape, layer.weight.new_ones((), dtype=torch.float32)
    if affine is not None and not quantizer.commutes_with_fold:
        gain = folding.per_channel(folding.without_zeros(affine.gain), layer.weight, layer.site.axis)
    weight = layer.weight.detach().float() * gain
    grid = quantizer.grid(weight).map(lambda scales: groups.expand(scales.detach(), shape))
    grid = grid._replace(scale=grid.output_step.clamp_min(SMALLEST_SCALE))
    position = weight / grid.scale
    lowest, highest = (torch.as_tensor(limit).to(position) for limit in reference.code_limits(grid))
    least, most = position.new_tensor(-torch.inf), position.new_tensor(torch.inf)
    if quantizer.dynamic:
        # The grid follows the extremes, so they stay where they are and no other weight may pass them.
        low, high = (groups.expand(end, shape) for end in groups.min_max(weight))
        low, high = low.clamp(max=0), high.clamp(min=0)
        if quantizer.format.symmetric and not rule_of(quantizer.format).full_range:
            high = torch.maximum(-low, high)
            low = -high
        fixed = ((weight == low) | (weight == high)) & ((weight != 0) | (low == high))
        least, most = (torch.where(fixed, weight, end) / grid.scale for end in (low, high))
        lowest, highest = least.round().clamp(lowest, highest), most.round().clamp(lowest, highest)
    choice = Choice(*(layer.as_matrices(part) for part in (position, grid.scale / gain, lowest, highest)))
    levels = layer.as_weight(rounder(choice, rows)).clamp(least, most) * grid.scale / gain
    return torch.where(least == most, layer.weight.detach(), levels.to(layer.weight.dtype))
