"""Scoring a language model against what it was before tuning, with no second copy of it."""

import math
from typing import Any

import torch
from torch import Tensor

from qatkit.deploy.metrics import kl_divergence
from qatkit.models.weights import WeightSource
from qatkit.run.engine import Engine
from qatkit.snapshots import evaluating
from qatkit.support.torch_internals import full_precision
from qatkit.tuning.batches import inputs_of
from qatkit.tuning.logits import Head
from qatkit.tuning.walker import Walker


class TextScorer:
    """Keeps the float model's head, and what that takes on each batch. Make it before tuning.

    A score has the mean KL "divergence" of the next token from the float model's, the share of the places with the
    float model's top token as "agreement", and the "perplexity".

    Attributes:
        exact: the float model's own score.
    """

    def __init__(self, engine: Engine, batches: list[Any], device: torch.device) -> None:
        self.walker, self.batches = Walker(engine, device=device), list(inputs_of(engine, batches))
        original = self.walker.weights.original
        self._float_head = {name: original(name).to("cpu", copy=True) for name in self.walker.outer_names}
        self._targets = self._hidden(original, quantizes_inputs=False)
        self.exact = self._score(self._targets, self._float_head.__getitem__)

    def quantized(self) -> dict[str, float]:
        """Return the score of the model as it is now."""
        source = self.walker.weights.quantized
        return self._score(self._hidden(source, quantizes_inputs=True), source)

    def _hidden(self, source: WeightSource, *, quantizes_inputs: bool) -> list[Tensor]:
        with evaluating(self.walker.model), full_precision():
            return [self.walker.run(each, source, quantizes_inputs=quantizes_inputs).cpu() for each in self.batches]

    @torch.no_grad()
    @full_precision()
    def _score(self, hidden: list[Tensor], source: WeightSource) -> dict[str, float]:
        walker, rows = self.walker, []
        our_head, their_head = Head(walker, source), Head(walker, self._float_head.__getitem__)
        for inputs, ours, theirs in zip(self.batches, hidden, self._targets, strict=True):
            ids = walker.to_device(inputs.kwargs["input_ids"])
            real = walker.real_tokens(inputs).view(ids.shape)[:, 1:] > 0
            ours, theirs = (walker.to_device(side)[:, :-1][real] for side in (ours, theirs))
            rows.append(ours.new_empty(len(ours), 3))
            for some in our_head.chunks(ours):
                found, wanted = our_head(ours[some]), their_head(theirs[some])
                rows[-1][some, 0], rows[-1][some, 1] = kl_divergence(wanted, found), found.argmax(1) == wanted.argmax(1)
                rows[-1][some, 2] = -found.log_softmax(1).gather(1, ids[:, 1:][real][some, None])[:, 0]
        divergence, agreement, loss = torch.cat(rows).mean(0).tolist()
        return {"divergence": divergence, "agreement": agreement, "perplexity": math.exp(min(loss, 700))}
