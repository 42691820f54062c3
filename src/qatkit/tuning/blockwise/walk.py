"""Rounding one block after another, each on what the rounded blocks before it give."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from qatkit.quantizers.gptq import FIXED_BLOCK, OUTPUT_DAMPING, TOKEN_DAMPING, factorize
from qatkit.quantizers.scale_search import round_blocks
from qatkit.recording.inputs import Inputs
from qatkit.support.collectives import average_over_ranks, copy_from_first_rank
from qatkit.support.progress import track
from qatkit.tuning.blockwise.stack import Stack, Weights
from qatkit.tuning.blockwise.store import Store
from qatkit.tuning.hessian import LanguageHessians
from qatkit.tuning.pruning import Pruned


class Walk:
    """Fills ``store``. What that holds already, from a run that was stopped, is only run through."""

    def __init__(
        self, stack: Stack, curvature: LanguageHessians, store: Store, names: set[str], pruned: Pruned
    ) -> None:
        self.stack, self.curvature, self.store, self.names, self.pruned = stack, curvature, store, names, pruned

    def run(self, batches: list[Inputs], weights: Weights, between_steps: Callable[[], None]) -> None:
        """``weights`` gives those in the store as they are there."""
        stack = self.stack
        for name in dict.fromkeys((stack.embedding, stack.head)):
            if self._waits(name):
                self._round(name, self.curvature.hessians[name].inputs, None)
        remembering = functools.cache(weights)
        stream = [stack.first_input(inputs, remembering).to("cpu", copy=True) for inputs in batches]
        del remembering
        for index in track(range(len(stack.blocks)), "Rounding blocks", piped=True):
            between_steps()
            if layers := {name: layer for name, layer in stack.layers[index].items() if self._waits(name)}:
                moments = self._moments(index, layers, batches, stream)
                for name in layers:
                    self._round(name, moments.pop(name), self.curvature.hessians.pop(name).outputs)
            with stack.block(index, weights) as run:
                for place, inputs in enumerate(batches if index + 1 < len(stack.blocks) else ()):
                    stream[place].copy_(run(inputs, stream[place]))

    def _waits(self, name: str) -> bool:
        return name in self.names and name not in self.store.places

    def _moments(
        self, index: int, layers: dict[str, nn.Module], batches: list[Inputs], stream: list[Tensor]
    ) -> dict[str, Tensor]:
        """Return the second moment of each layer's input, in which a token counts for as much as it matters."""
        stack, moments, shares = (
            self.stack,
            dict[str, Tensor](),
            {n: iter(self.curvature.token_weights(n)) for n in layers},
        )

        def watch(name: str, x: Tensor, y: Tensor) -> None:
            rows = x.flatten(0, -2) * next(shares[name]).to(x.device).sqrt().unsqueeze(1)
            if name not in moments:
                moments[name] = rows.new_zeros(rows.shape[1], rows.shape[1])
            moments[name].addmm_(rows.T, rows)

        with stack.block(index, self.curvature._weights) as run, stack.watching(layers, watch):
            for inputs, hidden in zip(batches, stream, strict=True):
                run(inputs, hidden)
        for moment in moments.values():
            average_over_ranks([moment])
        return moments

    def _round(self, name: str, inputs: Tensor, outputs: Tensor | None) -> None:
        stack = self.stack
        quantizer, weight = stack.quantizers[name], stack.parameters[name]
        pruned = quantizer.as_rows(self.pruned[weight]).to(stack.device) if weight in self.pruned else None
        rounded = round_blocks(
            quantizer.as_rows(self.curvature._weights(name)).to(stack.device),
            quantizer.number,
            factorize(inputs[None], TOKEN_DAMPING, quantizer.format.block_size or FIXED_BLOCK),
            None if outputs is None else factorize(outputs, OUTPUT_DAMPING),
            pruned,
        )
        copy_from_first_rank([t for t in (rounded.levels.view(torch.int8), *rounded.scales) if t is not None])
        self.store.put(name, rounded)
