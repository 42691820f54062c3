"""Training a language model one block after another, as EfficientQAT does (Chen et al., 2024).

A block gets its inputs from the quantized blocks before it, and learns the float block's outputs. So it also makes up
for their errors. Its codes, scales, norms and biases all train, and only its own state is in memory.
"""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qatkit.models.store import RoundedStore
from qatkit.quantizers.scale_search import Rounded
from qatkit.recording.calls import tensors_in
from qatkit.recording.inputs import Inputs
from qatkit.support.collectives import from_all_ranks
from qatkit.support.progress import track
from qatkit.support.store import Store
from qatkit.support.torch_internals import fast_products
from qatkit.tuning.hessian.language import LanguageHessians
from qatkit.tuning.pruning import Pruned
from qatkit.tuning.training.offsets import Rates, TunedWeights
from qatkit.tuning.walk import Walk

RATES = Rates(scales=0.006, levels=0.02)
METRIC_TOKENS = 8192
_DAMPING = 0.1  # Of the metric's median diagonal entry.
_MOST_PASSES = 4  # Over the same text. More would only learn it by heart.
_STEP_FORWARDS = 5  # What a step takes, until one has been timed.


class BlockTraining:
    """Each block keeps its result only if that is better on the batches that are held back.

    Attributes:
        state: the weights, with the blocks that are done.
    """

    def __init__(
        self, start: TunedWeights, batches: list[Inputs], held: list[Inputs], vectors: list[str], store: Store
    ) -> None:
        self.state, self.walker, self.vectors, self._store = start, start.walker, vectors, store
        self._trained = RoundedStore(store, self.walker.weights.quantizers)
        self._batches, self._count = [*batches, *held], len(batches)
        self._floats = Walk(self.walker, self._batches, start.floats, on_disk=True)
        self._ours = Walk(self.walker, self._batches, self._weights, quantizes_inputs=True, on_disk=True)
        self._step_seconds: float | None = None

    def _weights(self, name: str) -> Any:
        return self.state(name)

    def run(self, passes: float, deadline: float | None, pruned: Pruned, between: Callable[[], None]) -> TunedWeights:
        """Train each block for so many ``passes`` over the batches, or for its share of the time to a ``deadline``."""
        depth, fewest = len(self.walker.layers), min(from_all_ranks(self._count))
        for place in track(range(depth), "Training blocks", piped=True):
            matrices = [name for name in self.walker.layers[place] if name in self.state.rounded]
            if not matrices:
                continue
            if not all(from_all_ranks(f"block{place}" in self._store.own)):
                between()
                metric, forward = self._metric(place, between), self._advance(place)
                steps = math.ceil(passes * fewest)
                if deadline is not None:
                    seconds = (deadline - time.monotonic()) / (depth - place) - 2 * forward * len(self._batches)
                    steps = int(seconds / (self._step_seconds or _STEP_FORWARDS * forward))
                    steps = max(0, min(*from_all_ranks(steps), _MOST_PASSES * fewest))
                self._store.own.put(f"block{place}", self._train(place, matrices, metric, steps, pruned, between))
            if vectors := dict(self._store.own.get(f"block{place}")):
                del vectors[""]
                rounded = self.state.rounded | dict.fromkeys(matrices, self._trained)
                self.state = replace(self.state, rounded=rounded, offsets=self.state.offsets | vectors)
        return self.state

    def _advance(self, place: int) -> float:
        """Bring the block its inputs and its targets. Return the seconds that it takes for a batch."""
        self._ours.finish(place)
        self._floats.finish(place)
        start = time.monotonic()
        self._floats.finish(place + 1)
        return (time.monotonic() - start) / len(self._batches)

    def _train(
        self, place: int, matrices: list[str], metric: Tensor, steps: int, pruned: Pruned, between: Callable[[], None]
    ) -> dict[str, Tensor]:
        """Store the matrices and return the offsets of the vectors, with a mark under "". If worse, return nothing."""
        if not steps:
            return {}
        vectors = [name for name in self.vectors if name in self.walker.block_names[place]]
        state, optimizer = self.state.trainable(matrices, vectors, RATES, steps, pruned)
        random, start = torch.Generator().manual_seed(place), time.monotonic()
        order = torch.cat([torch.randperm(self._count, generator=random) for _ in range(-(-steps // self._count))])
        for step, index in enumerate(order[:steps].tolist()):
            between()
            with torch.enable_grad(), fast_products():
                self._loss(place, index, state, metric).backward()
            optimizer.step(step)
        self._step_seconds = (time.monotonic() - start) / steps
        held = range(self._count, len(self._batches))
        gain = sum(float(self._loss(place, i, self.state, metric) - self._loss(place, i, state, metric)) for i in held)
        if not sum(from_all_ranks(gain)) > 0:
            return {}
        for name in matrices:
            (levels, scales), before = state.codes(name), self.state.codes(name)
            scales = scales._replace(super_scales=scales.super_scales.half()).to("cpu")
            self._trained.put({self._trained.entry(name): Rounded(levels.to(before.levels), scales)})
        return {name: state.offsets[name].detach() for name in vectors} | {"": torch.zeros(())}

    def _loss(self, place: int, index: int, state: TunedWeights, metric: Tensor) -> Tensor:
        """An attention sink is far longer than the other tokens, and so its error counts relative to its length."""
        with torch.no_grad():
            target = next(tensors_in(self._floats.result(index, place))).flatten(0, -2)
        errors = next(tensors_in(self._ours.result(index, place, state))).flatten(0, -2) - target
        lengths, real = target.square().sum(1).clamp_min(1e-30), self.walker.real_tokens(self._batches[index])
        weights = (4 * lengths.median() / lengths).clamp_max(1) * (real if len(real) == len(lengths) else 1)
        return ((errors @ metric) * errors).sum(1) @ weights / weights.sum().clamp_min(1e-30)

    def _metric(self, place: int, between: Callable[[], None]) -> Tensor:
        """Return the damped Hessian of the KL divergence at a block's output. One pass finds those of all blocks."""
        if not all(from_all_ranks("metric0" in self._store.own)):
            sizes = torch.tensor([len(self.walker.real_tokens(inputs)) for inputs in self._batches[: self._count]])
            some = self._batches[: 1 + int((sizes.cumsum(0)[:-1] < METRIC_TOKENS).sum())]
            for each, hessian in LanguageHessians(self.walker, some, self.state.floats, Store()).at_outputs(between):
                self._store.own.put(f"metric{each}", {"": hessian})
        metric = self._store.own.get(f"metric{place}")[""].to(self.walker.device, copy=True)
        metric /= metric.diagonal().mean().clamp_min(1e-30)
        metric.diagonal().add_(_DAMPING * metric.diagonal().cpu().median().clamp_min(1e-3))
        return metric
