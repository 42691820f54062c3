"""Better rounding and a corrected bias for each layer of a model, in turn."""

import functools
from collections.abc import Collection

import torch
from torch import Tensor

from qatkit.formats.format import type_of
from qatkit.recording.frames import lookup
from qatkit.recording.inputs import Inputs
from qatkit.run import folding
from qatkit.run.engine import Engine
from qatkit.run.runner import Runner
from qatkit.run.simulation import SIMULATE
from qatkit.run.weights import simulate_weight
from qatkit.support.collectives import copy_from_first_rank
from qatkit.support.progress import track
from qatkit.tuning.hessian import Hessian, layer_hessians
from qatkit.tuning.layers import InputRows, Layer
from qatkit.tuning.pruning import Pruned
from qatkit.tuning.rounding.adaround import learn_codes
from qatkit.tuning.rounding.grids import LayerGrid
from qatkit.tuning.rounding.sampled import SampledGptq
from qatkit.tuning.rounding.stages import with_rows
from qatkit.tuning.walker import Walker

ROUNDING_METHODS = ("gptq", "adaround")

_COMPARED_ROWS = 512
_OUTLYING = 4  # Times the upper quartile of the rows' squared errors.


def correct_layers(
    engine: Engine,
    original: Engine,
    layers: list[Layer],
    batches: list[Inputs],
    methods: Collection[str],
    pruned: Pruned,
    rounded: dict[str, Tensor] | None = None,
) -> None:
    """Correct ``layers`` in turn, toward the float model of ``original``. All ranks end with the first one's result.

    Args:
        methods: of these, "gptq", "adaround" and "bias" count here.
        rounded: weights that were rounded earlier, and that stand in for the present ones.
    """
    tuned, exact = Walker(engine, batches[0]), Walker(original, batches[0])
    by_gptq = "gptq" in methods and "adaround" not in methods
    coarse = [layer for layer in layers if by_gptq and _is_worth_a_hessian(engine, layer)]
    hessians = layer_hessians(exact, coarse, batches)
    # Coarse layers that all made up for the same earlier errors would overshoot, and double the divergence.
    walk = with_rows(tuned, exact, layers, batches, float_only=set(hessians))
    for layer, rows in track(walk, "Refining", total=len(layers)):
        correct(engine, layer, rows, methods, pruned, hessians.pop(layer.name, None), (rounded or {}).get(layer.name))
    copy_from_first_rank([*engine.root.parameters(), *engine.root.buffers()])


def _is_worth_a_hessian(engine: Engine, layer: Layer) -> bool:
    """Whether the layer is one matrix, used once, with coarse steps that may be searched.

    Eight bits gain too little to pay for a backward pass. On a grid that follows the weights' extremes, as that of
    ``w4`` does, a vision transformer gained nothing over plain GPTQ.
    """
    format = engine.quantizers[layer.name].format
    is_searchable = format.range == "learned" and format.granularity == "channel" and bool(format.symmetric)
    is_one_matrix = layer.groups == 1 and layer.span == layer.inputs and not layer.is_tall
    return format.bits < 8 and is_searchable and is_one_matrix and len(layer.biases) == 1


def correct(
    engine: Engine,
    layer: Layer,
    rows: InputRows,
    methods: Collection[str],
    pruned: Pruned,
    hessian: Hessian | None,
    rounded: Tensor | None,
) -> None:
    """Give the layer the best of the roundings, then take out the mean error. This overwrites ``rows``."""
    site, quantizer = layer.site, engine.quantizers[layer.name]
    affine = None if site.fold is None else folding.affine_of(engine.root, site.fold)
    if site.inputs and site.kind != "conv":
        _spare_outliers(rows)
    original, best = layer.as_matrices(layer.weight.float()), layer.weight if rounded is None else rounded

    def values(weight: Tensor) -> Tensor:
        simulated = simulate_weight(Runner(engine, SIMULATE, False), quantizer, weight, site.axis, affine)
        return layer.as_matrices(simulated.values.float())

    def error(weight: Tensor) -> float:
        found, some = values(weight), slice(None, None, -(-rows.exact.shape[1] // _COMPARED_ROWS))
        return sum(float(rows.errors(found[:, c], original[:, c], some).square_().sum()) for c in layer.chunks())

    offset = layer.biases[0] if site.fold is None else lookup(engine.root, site.fold.mean)
    if "bias" not in methods or len(layer.biases) > 1:  # The rows of a weight that several ops use are those of none.
        offset = None
    means, number = InputRows(*(part.mean(1, keepdim=True) for part in rows)), type_of(quantizer.format)
    if any(method in methods for method in ROUNDING_METHODS):
        if offset is not None:  # An error that is the same for all rows is the bias's to correct.
            rows = InputRows(*(part.sub_(mean) for part, mean in zip(rows, means, strict=True)))
        # The plain rounding competes too, unless the Hessian tells more about errors than this layer's outputs do.
        grid, tries = LayerGrid(layer, quantizer, affine, pruned.get(layer.stored)), [best] if hessian is None else []
        if "gptq" in methods:
            gptq = SampledGptq(layer, number, rows, hessian)
            if hessian is not None:
                grid.search_scales(gptq.cost)
            tries.append(grid.rounded(gptq))
            del gptq
        if "adaround" in methods and number.is_integer:
            tries.append(grid.rounded(functools.partial(learn_codes, rows)))
        best = min(tries, key=error) if len(tries) > 1 else tries[0]
    if offset is not None:
        if layer.takes_tokens:  # In a transformer each layer would make up for the same earlier error, and overshoot.
            means = means._replace(exact=means.quantized)
        drift = means.errors(values(best), original).flatten().nan_to_num(0, 0, 0).to(offset)
        drift = drift.masked_fill(pruned[offset], 0) if offset in pruned else drift
        offset.add_(drift, alpha=-1 if site.fold is None else 1)
    layer.write(torch.where(pruned[layer.stored], layer.weight, best) if layer.stored in pruned else best)


def _spare_outliers(rows: InputRows) -> None:
    """Leave uncorrected the few tokens whose huge values were clipped: making up for them would harm all the others."""
    errors = (rows.quantized - rows.exact).square_().sum((0, 2))
    outlying = ~(errors <= _OUTLYING * errors.cpu().quantile(0.75))  # Some releases take float64 for it.
    rows.quantized[:, outlying] = rows.exact[:, outlying]
