"""Scoring a language model against what it was before tuning, with no second copy of it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from qatkit.deploy.metrics import kl_divergence
from qatkit.models.weights import WeightSource
from qatkit.recording.inputs import Inputs
from qatkit.snapshots import evaluating
from qatkit.support.collectives import average_over_ranks
from qatkit.support.torch_internals import full_precision
from qatkit.tuning.logits import Head, hidden_divergence
from qatkit.tuning.walker import Walker, token_ids


class TextScorer:
    """Keeps what the float model's head takes on each batch. Make it before tuning.

    A score has the mean KL "divergence" of the next token from the float model's, the share of the places with the
    float model's top token as "agreement", and the "perplexity". Of an embedder it has only the first.
    """

    def __init__(self, walker: Walker, batches: list[Inputs], float_head: WeightSource | None = None) -> None:
        """Without a ``float_head`` that outlasts tuning, it keeps a copy of the head's weights."""
        self.walker, self.batches, original = walker, batches, walker.weights.original
        self._float_head = float_head or {n: original(n).to("cpu", copy=True) for n in walker.outer_names}.__getitem__
        self._targets = self._hidden(original, quantizes_inputs=False)

    def float_score(self) -> dict[str, float]:
        return self._score(self._targets, self._float_head, over_ranks=False)

    def score(self, source: WeightSource | None = None, *, over_ranks: bool = False) -> dict[str, float]:
        """Return the score with these weights, or of the model as it is now."""
        source = source or self.walker.weights.quantized
        return self._score(self._hidden(source, quantizes_inputs=True), source, over_ranks=over_ranks)

    def _hidden(self, source: WeightSource, *, quantizes_inputs: bool) -> list[Tensor]:
        with evaluating(self.walker.model), full_precision():
            return [self.walker.run(each, source, quantizes_inputs=quantizes_inputs).cpu() for each in self.batches]

    @torch.no_grad()
    @full_precision()
    def _score(self, hidden: list[Tensor], source: WeightSource, *, over_ranks: bool) -> dict[str, float]:
        walker, sums = self.walker, torch.zeros(5, device=self.walker.device)
        our_head, their_head = Head(walker, source), Head(walker, self._float_head)
        for inputs, ours, theirs in zip(self.batches, hidden, self._targets, strict=True):
            ids = walker.to_device(token_ids(inputs))
            real = walker.real_tokens(inputs).view(ids.shape) > 0
            following, has_following = ids.roll(-1, 1)[real], F.pad(real[:, 1:], (0, 1))[real]
            ours, theirs = walker.to_device(ours)[real], walker.to_device(theirs)[real]
            for some in our_head.chunks(ours):
                found, wanted = our_head(ours[some]), their_head(theirs[some])
                if not our_head.gives_logits:
                    sums[0], sums[-1] = sums[0] + hidden_divergence(wanted, found).sum(), sums[-1] + len(found)
                    continue
                losses = F.cross_entropy(found, following[some], reduction="none") * has_following[some]
                figures = kl_divergence(wanted, found), found.argmax(1) == wanted.argmax(1), losses, has_following[some]
                sums += torch.stack([*figures, torch.ones_like(losses)]).sum(1)
        average_over_ranks([sums] if over_ranks else [])
        divergence, agreement, loss, predicted, count = sums
        perplexity = math.exp(min(float(loss / predicted), 700))
        return {
            "divergence": float(divergence / count),
            "agreement": float(agreement / count),
            "perplexity": perplexity,
        }
