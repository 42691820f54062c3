"""Better rounding and a corrected bias for one layer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qatkit.formats.format import rule_of, type_of
from qatkit.formats.types import SMALLEST_SCALE
from qatkit.kernels import reference
from qatkit.quantizers.quantizer import Quantizer
from qatkit.recording.frames import lookup
from qatkit.run import folding
from qatkit.run.engine import Engine
from qatkit.run.runner import Runner
from qatkit.run.simulation import SIMULATE
from qatkit.run.weights import simulate_weight
from qatkit.tuning import curvature
from qatkit.tuning.pruning import Pruned, off_zero
from qatkit.tuning.rounding.layers import Layer
from qatkit.tuning.rounding.problem import Choice, Rounder, Rounding, Rows

_JUDGED_ROWS = 512
_OUTLYING = 4  # Times the upper quartile of the rows' squared errors.


def correct(
    engine: Engine,
    layer: Layer,
    rows: Rows,
    rounders: Sequence[Rounder],
    pruned: Pruned,
    *,
    bias: bool,
    moments: curvature.Moments | None = None,
    rounded: Tensor | None = None,
) -> None:
    """Give the layer the best of the roundings, its present one included, then take out the mean error.

    With ``moments``, those choose the rounding and the scales instead. A weight that was ``rounded`` earlier stands in
    for the present one. It overwrites ``rows``.
    """
    site, quantizer = layer.site, engine.quantizers[layer.name]
    affine = None if site.fold is None else folding.affine_of(engine.root, site.fold)
    if site.inputs and site.kind != "conv":
        _spare_outliers(rows)
    original, best = layer.as_matrices(layer.weight.float()), layer.weight if rounded is None else rounded

    def values(weight: Tensor) -> Tensor:
        simulated = simulate_weight(Runner(engine, SIMULATE, False), quantizer, weight, site.axis, affine)
        return layer.as_matrices(simulated.values.float())

    def error(weight: Tensor) -> float:
        found, some = values(weight), slice(None, None, -(-rows.exact.shape[1] // _JUDGED_ROWS))
        return sum(float(rows.errors(found[:, c], original[:, c], some).square_().sum()) for c in layer.chunks())

    offset = layer.biases[0] if site.fold is None else lookup(engine.root, site.fold.mean)
    # The rows of a weight that several ops use are those of none of them.
    bias = bias and offset is not None and len(layer.biases) == 1
    means = Rows(*(part.mean(1, keepdim=True) for part in rows))
    if rounders and type_of(quantizer.format).is_integer:
        if bias:  # An error that is the same for all rows is the bias's to correct.
            rows = Rows(*(part.sub_(mean) for part, mean in zip(rows, means, strict=True)))
        zeros = pruned.get(layer.stored)
        if moments is None:
            tries = (_rounded(quantizer, layer, affine, rounder(rows), zeros) for rounder in rounders)
            best = min([best, *tries], key=error)
        else:
            levels = curvature.rounded(quantizer, layer, rows, moments, zeros)
            best = off_zero(levels, folding.per_channel(quantizer.scale, levels, site.axis), layer.weight)
    if bias and offset is not None:
        if layer.takes_tokens:  # In a transformer each layer would make up for the same earlier error, and overshoot.
            means = means._replace(exact=means.quantized)
        drift = means.errors(values(best), original, slice(None)).flatten().nan_to_num(0, 0, 0).to(offset)
        drift = drift.masked_fill(pruned[offset], 0) if offset in pruned else drift
        offset.add_(drift, alpha=-1 if site.fold is None else 1)
    layer.write(torch.where(pruned[layer.stored], layer.weight, best) if layer.stored in pruned else best)


def _spare_outliers(rows: Rows) -> None:
    """Leave uncorrected the few tokens whose huge values were clipped: making up for them would harm all the others."""
    errors = (rows.quantized - rows.exact).square_().sum((0, 2))
    outlying = ~(errors <= _OUTLYING * errors.cpu().quantile(0.75))  # Some releases take float64 for it.
    rows.quantized[:, outlying] = rows.exact[:, outlying]


def _rounded(
    quantizer: Quantizer, layer: Layer, affine: folding.Affine | None, rounding: Rounding, pruned: Tensor | None
) -> Tensor:
    """Return the weight on the levels that ``rounding`` chooses."""
    groups, stored, axis = quantizer.groups, layer.weight.detach(), layer.site.axis
    whole, gains = stored.float(), stored.new_ones((), dtype=torch.float32)
    if affine is not None and not quantizer.commutes_with_fold:
        gains = folding.per_channel(folding.without_zeros(affine.gain), stored, axis)
        whole = whole * gains
    grids, extremes = quantizer.grid(whole), groups.min_max(whole) if quantizer.dynamic else ()

    def fill(result: Tensor, chunk: slice) -> None:
        def own(like_weight: Tensor) -> Tensor:
            return layer.part(like_weight, chunk)

        def spread(scales: Tensor) -> Tensor:
            if groups.block is not None and groups.axis != axis:
                return groups.expand(own(scales.detach()), weight.shape)
            return own(groups.expand(scales.detach(), whole.shape))

        weight, gain = own(whole), own(gains)
        grid = grids.map(spread)
        scale = grid.output_step.clamp_min(SMALLEST_SCALE)
        position, step = weight / scale, scale / gain
        lowest, highest = (torch.as_tensor(limit).to(position) for limit in reference.code_limits(grid))
        least, most = position.new_full((), -torch.inf), position.new_full((), torch.inf)
        if extremes:
            least, most = (end / scale for end in _within_extremes(quantizer, weight, *map(spread, extremes)))
        if pruned is not None:
            least, most = (torch.where(own(pruned), 0, end) for end in (least, most))
        lowest, highest = least.round().clamp(lowest, highest), most.round().clamp(lowest, highest)
        choice = Choice(*(layer.as_matrices(part.expand_as(weight)) for part in (position, step, lowest, highest)))
        levels = layer.as_weight(rounding(choice)).clamp(least, most).mul_(scale).div_(gain)
        own(result).copy_(torch.where(least == most, own(stored), off_zero(levels, step, own(stored))))

    result = torch.empty_like(stored)
    for chunk in layer.chunks():
        fill(result, chunk)
    return result


def _within_extremes(quantizer: Quantizer, weight: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Return each weight's bounds. A dynamic grid follows the extremes, so they stay, and no other may pass them."""
    low, high = low.clamp(max=0), high.clamp(min=0)
    if quantizer.format.symmetric and not rule_of(quantizer.format).full_range:
        high = torch.maximum(-low, high)
        low = -high
    fixed = ((weight == low) | (weight == high)) & ((weight != 0) | (low == high))
    return torch.where(fixed, weight, low), torch.where(fixed, weight, high)
