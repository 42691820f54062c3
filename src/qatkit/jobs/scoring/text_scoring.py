"""Scoring a language model against what it was before tuning, with no second copy of it."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from qatkit.run.engine import Engine
from qatkit.snapshots import evaluating
from qatkit.support.torch_internals import full_precision
from qatkit.tuning.batches import inputs_of
from qatkit.tuning.blockwise import logits
from qatkit.tuning.blockwise.distilling import Student
from qatkit.tuning.blockwise.stack import Head, Stack, Weights


@dataclass(frozen=True, kw_only=True)
class TextScore:
    """One model's row.

    Attributes:
        divergence: the mean KL divergence of the next token from the float model's.
        agreement: the share of places with the float model's top token.
        size: in bytes, or 0 for a model that was not written.
        tokens_per_second: that its runtime generates on this machine.
    """

    divergence: float
    agreement: float
    perplexity: float
    size: int = 0
    tokens_per_second: float | None = None

    def as_data(self) -> dict[str, float | None]:
        return {key: value if value is not None and math.isfinite(value) else None for key, value in vars(self).items()}


class TextScorer:
    """Keeps the float model's head, and what that takes on each batch."""

    def __init__(self, engine: Engine, batches: list[Any], device: torch.device) -> None:
        self.engine, self.stack, self.batches = engine, Stack(engine, device), list(inputs_of(engine, batches))
        self.originals = {name: self.stack.original(name).to("cpu", copy=True) for name in self.stack.beside_blocks}
        self.targets = self._hidden(self.stack.original)
        ours = set(engine.parameters())
        size = sum(parameter.nbytes for parameter in engine.root.parameters() if parameter not in ours)
        self.exact = self._score(self.targets, self.originals.__getitem__, size)

    def quantized(self) -> TextScore:
        weights = Student(self.stack)
        return self._score(self._hidden(weights, rounds=True), weights, 0)

    def _hidden(self, weights: Weights, *, rounds: bool = False) -> list[torch.Tensor]:
        with evaluating(self.engine.root), self.engine.running(None), full_precision():
            return [self.stack.run(inputs, weights, rounds=rounds).cpu() for inputs in self.batches]

    @torch.no_grad()
    @full_precision()
    def _score(self, hidden: list[torch.Tensor], weights: Weights, size: int) -> TextScore:
        stack, rows = self.stack, []
        heads = Head(stack, weights), Head(stack, self.originals.__getitem__)
        for inputs, ours, theirs in zip(self.batches, hidden, self.targets, strict=True):
            ids = stack.here(inputs.kwargs["input_ids"])
            real = stack.real(inputs).view(ids.shape)[:, 1:] > 0
            ours, theirs = stack.here(ours)[:, :-1][real], stack.here(theirs)[:, :-1][real]
            rows.append(logits.compared(ours, heads[0], theirs, heads[1], ids[:, 1:][real]))
        divergence, agreement, loss = torch.cat(rows).mean(0).tolist()
        return TextScore(divergence=divergence, agreement=agreement, perplexity=math.exp(min(loss, 700)), size=size)
