"""GPTQ for a language model: one block after another, each on what the rounded blocks before it give."""

from collections.abc import Callable, Collection
from typing import cast

import torch
from torch import Tensor

from qatkit.models.store import RoundedStore
from qatkit.models.weights import WeightSource
from qatkit.quantizers.gptq import FIXED_BLOCK, OUTPUT_DAMPING, TOKEN_DAMPING, factorize
from qatkit.quantizers.scale_search import round_blocks
from qatkit.recording.inputs import Inputs
from qatkit.support.collectives import average_over_ranks, copy_from_first_rank
from qatkit.support.progress import track
from qatkit.tuning.hessian import LanguageHessians
from qatkit.tuning.pruning import Pruned
from qatkit.tuning.walk import Walk
from qatkit.tuning.walker import LayerCall, Walker


def round_language_model(
    walker: Walker,
    estimate: LanguageHessians,
    store: RoundedStore,
    names: Collection[str],
    pruned: Pruned,
    batches: list[Inputs],
    rounded: WeightSource,
    between_steps: Callable[[], None],
) -> None:
    """Round the named weights into ``store``, but for those that it holds already from a run that was stopped.

    Args:
        estimate: made from the same batches. This uses it up.
        rounded: gives the weights that are in the store as they are there.
    """
    weights, waiting = walker.weights, set(names) - store.places.keys()

    def round_weight(name: str) -> None:
        quantizer, parameter, hessian = weights.quantizers[name], weights.parameters[name], estimate.hessians.pop(name)
        assert hessian.inputs is not None
        result = round_blocks(
            quantizer.as_rows(estimate.source(name)).to(walker.device),
            quantizer.number,
            factorize(hessian.inputs[None], TOKEN_DAMPING, quantizer.format.block_size or FIXED_BLOCK),
            None if hessian.outputs is None else factorize(hessian.outputs, OUTPUT_DAMPING),
            quantizer.as_rows(pruned[parameter]).to(walker.device) if parameter in pruned else None,
        )
        copy_from_first_rank([t for t in (result.levels.view(torch.int8), *result.scales) if t is not None])
        store.put(name, result)

    for name in sorted(waiting & {weights.embedding, weights.head}):
        round_weight(name)
    walk = Walk(walker, batches, rounded)
    for index, layers in enumerate(track(walker.layers, "Rounding blocks", piped=True)):
        between_steps()
        walk.finish(index)
        if own := [name for name in layers if name in waiting]:
            _sum_input_factors(walk, estimate, own)
            for name in own:
                round_weight(name)


def _sum_input_factors(walk: Walk, estimate: LanguageHessians, names: list[str]) -> None:
    """Give one block's Hessians their input factors, in which a token counts for as much as it matters."""
    counts = {name: iter(estimate.token_weights(name)) for name in names}

    def watch(layer: LayerCall) -> None:
        x, hessian = layer.input.flatten(0, -2), estimate.hessians[layer.name]
        if hessian.inputs is None:
            hessian.inputs = x.new_zeros(x.shape[1], x.shape[1])
        hessian.add_inputs(x * next(counts[layer.name]).to(x.device).sqrt().unsqueeze(1))

    walk.visit(dict.fromkeys(names, 1), watch, estimate.source)
    for name in names:
        average_over_ranks([cast(Tensor, estimate.hessians[name].inputs)])
