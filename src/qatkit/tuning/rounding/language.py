"""GPTQ for a language model: one block after another, each on what the rounded blocks before it give."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from qatkit.models.store import RoundedStore
from qatkit.models.weights import WeightSource
from qatkit.quantizers.gptq import FIXED_BLOCK, OUTPUT_DAMPING, TOKEN_DAMPING, factorize
from qatkit.quantizers.scale_search import concatenated, round_blocks
from qatkit.recording.calls import tensors_in
from qatkit.recording.inputs import Inputs
from qatkit.support.collectives import average_over_ranks, copy_from_first_rank
from qatkit.support.progress import track
from qatkit.tuning.experts import ExpertRows
from qatkit.tuning.hessian import GradientTaps, Hessian, LanguageHessians, sampled_gradient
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

    def round_weight(name: str, routed: ExpertRows | None = None) -> None:
        quantizer, parameter = weights.quantizers[name], weights.parameters[name]
        hessian, count = estimate.hessians.pop(name, Hessian(None)), weights.matrix_count(name)
        factors = [hessian.inputs] if routed is None else routed.hessians(same_inputs=name not in estimate.writers)
        outputs = None if hessian.outputs is None else factorize(hessian.outputs, OUTPUT_DAMPING)
        matrices = quantizer.as_rows(estimate.source(name)).to(walker.device).chunk(count)
        zeros = quantizer.as_rows(pruned[parameter]).to(walker.device) if parameter in pruned else None
        parts, block = [], FIXED_BLOCK if quantizer.blocks.whole_rows else quantizer.blocks.size
        for index, factor in enumerate(factors):
            mask = None if zeros is None else zeros.chunk(count)[index]
            inputs = None if factor is None else factorize(factor[None], TOKEN_DAMPING, block)
            parts.append(round_blocks(matrices[index], quantizer.number, inputs, outputs, mask))
        result = concatenated(parts)
        copy_from_first_rank([t for t in (result.levels.view(torch.int8), *result.scales) if t is not None])
        store.put(name, result)

    # The embedding and the head have their Hessians already. Any other weight outside the blocks is rounded plainly.
    for name in sorted(waiting.difference(*walker.layers)):
        round_weight(name)
    walk = Walk(walker, batches, rounded)
    for index, layers in enumerate(track(walker.layers, "Rounding blocks", piped=True)):
        between_steps()
        walk.finish(index)
        if own := [name for name in layers if name in waiting]:
            routed = _gather_inputs(walk, index, estimate, own)
            for name in own:
                round_weight(name, routed.pop(name, None))


def _gather_inputs(walk: Walk, place: int, estimate: LanguageHessians, names: list[str]) -> dict[str, ExpertRows]:
    """Give one block's Hessians their input factors, in which a token counts for as much as it matters.

    The rows of routed weights are returned instead. A random gradient at the block's result tells how much each of
    them matters, with its router's weight.
    """
    walker, weights, taps = walk.walker, walk.walker.weights, GradientTaps()
    counts = {name: iter(estimate.token_weights(name)) for name in names if name not in estimate.routed}
    routed = {
        name: ExpertRows(weights.matrix_count(name), weights.matrix_shape(name)[1], walker.device, estimate.tokens)
        for name in names
        if name in estimate.routed
    }

    def watch(layer: LayerCall) -> Tensor | None:
        x, hessian = layer.input.detach().flatten(0, -2), estimate.hessians[layer.name]

        def take(gradient: Tensor) -> None:
            sizes = torch.linalg.vector_norm(gradient.reshape(len(x), -1), dim=1, keepdim=True)
            routed[layer.name].add(x * sizes, layer.experts)

        if layer.name in routed:
            return taps.tap(layer.output, take) if len(x) else None
        if hessian.inputs is None:
            hessian.inputs = x.new_zeros(x.shape[1], x.shape[1])
        hessian.add_inputs(x * next(counts[layer.name]).to(x.device).sqrt().unsqueeze(1))
        return None

    def backward(index: int, result: Any) -> None:
        if (first := next(tensors_in(result))).requires_grad:
            signs = sampled_gradient(first.detach(), taps.random, by_divergence=False)
            taps.backward([first], [signs * tokens[index].to(first.device).sqrt().view(*first.shape[:-1], 1)])

    if routed:
        tokens = estimate.token_weights(walker.spec.blocks[place].path)
        walk.visit_block(place, names, watch, estimate.source, backward)
    else:
        walk.visit(dict.fromkeys(names, 1), watch, estimate.source)
    for name in counts:
        average_over_ranks([factor for factor in [estimate.hessians[name].inputs] if factor is not None])
    return routed
