"""Scoring a language model against what it was before tuning, with no second copy of it."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from qatkit.deploy.metrics import kl_divergence
from qatkit.models.weights import WeightSource
from qatkit.recording.inputs import Inputs
from qatkit.snapshots import evaluating
from qatkit.support.collectives import from_all_ranks
from qatkit.support.store import Store
from qatkit.support.torch_internals import full_precision
from qatkit.tuning.logits import Head, hidden_divergence
from qatkit.tuning.walk import Walk
from qatkit.tuning.walker import Walker, token_ids


class TextScorer:
    """Keeps what the float model's head takes on each batch. Use it before the model is written to.

    A score has the mean KL "divergence" of the next token from the float model's, the share of the places with the
    float model's top token as "agreement", and the "perplexity". Of an embedder it has only the first.
    """

    def __init__(self, walker: Walker, batches: list[Inputs], store: Store | None = None) -> None:
        """Each rank has its own batches, and all call each method.

        The ``store`` keeps the float model's results and the score of each stage, for a run that is taken up again.
        """
        self.walker, self.batches, self._store, original = walker, batches, store or Store(), walker.weights.original
        shared = self._store.shared
        targets = shared.once("targets", lambda: {str(n): x for n, x in enumerate(self._hidden(original, False))})
        self._targets = [targets[str(index)] for index in range(len(batches))]

    def float_score(self) -> dict[str, float]:
        return self._figures("float", lambda: self._sums(self._targets, None))

    def score(self, source: WeightSource | None = None, stage: str | None = None) -> dict[str, float]:
        """Return the score with these weights, or of the model as it is now. That of a ``stage`` is taken only once."""
        weights = source or self.walker.weights.quantized
        return self._figures(stage, lambda: self._sums(self._hidden(weights, True), weights))

    def _figures(self, stage: str | None, sums: Callable[[], Tensor]) -> dict[str, float]:
        store = self._store.shared if stage == "float" else self._store
        own = sums() if stage is None else store.once(stage, lambda: {"sums": sums()})["sums"].clone()
        divergence, agreement, loss, predicted, count = torch.stack(from_all_ranks(own)).sum(0)
        return {
            "divergence": float(divergence / count),
            "agreement": float(agreement / count),
            "perplexity": math.exp(min(float(loss / predicted), 700)),
        }

    def _hidden(self, source: WeightSource, quantizes_inputs: bool) -> list[Tensor]:
        with evaluating(self.walker.model), full_precision():
            walk = Walk(self.walker, self.batches, source, quantizes_inputs=quantizes_inputs)
            return [hidden.cpu() for hidden in walk.outputs()]

    @torch.no_grad()
    @full_precision()
    def _sums(self, hidden: list[Tensor], source: WeightSource | None) -> Tensor:
        """Without a ``source``, the hidden states are the float model's."""
        walker, sums = self.walker, torch.zeros(5, device=self.walker.device)
        their_head = Head(walker, walker.weights.original)
        our_head = their_head if source is None else Head(walker, source)
        for inputs, ours, theirs in zip(self.batches, hidden, self._targets, strict=True):
            ids = walker.to_device(token_ids(inputs))
            real = walker.real_tokens(inputs).view(ids.shape) > 0
            following, has_following = ids.roll(-1, 1)[real], F.pad(real[:, 1:], (0, 1))[real]
            ours, theirs = walker.to_device(ours)[real], walker.to_device(theirs)[real]
            for some in our_head.chunks(ours):
                wanted = their_head(theirs[some])
                found = wanted if source is None else our_head(ours[some])
                if not our_head.gives_logits:
                    sums[0], sums[-1] = sums[0] + hidden_divergence(wanted, found).sum(), sums[-1] + len(found)
                    continue
                losses = F.cross_entropy(found, following[some], reduction="none") * has_following[some]
                divergences = torch.zeros_like(losses) if source is None else kl_divergence(wanted, found)
                figures = divergences, found.argmax(1) == wanted.argmax(1), losses, has_following[some]
                sums += torch.stack([*figures, torch.ones_like(losses)]).sum(1)
        return sums.cpu()
