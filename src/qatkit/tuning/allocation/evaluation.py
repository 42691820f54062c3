"""A user's ``evaluate``, as the loss of a candidate against the float model."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qatkit.snapshots import evaluating
from qatkit.support.collectives import from_all_ranks
from qatkit.support.errors import QuantizationError, warn
from qatkit.tuning.allocation.ladder import Loss


class Evaluation:
    """Scores the float model at once. The scores of all ranks count together, so that they decide alike."""

    def __init__(self, evaluate: Callable[[nn.Module], Any], float_model: nn.Module, max_loss: float) -> None:
        self._evaluate = evaluate
        self._floats = self._scores(float_model)
        if not math.isfinite(score := float(self._floats[0].mean())):
            raise QuantizationError(f"choose_bits: evaluate gives the float model a score of {score}")
        if 0 < score <= min(1, max_loss):
            warn(
                f"the float model's score is {score:.3g}, so max_loss={max_loss:g} allows it to fall to zero. It is in "
                f"the unit of evaluate: for {max_loss:g}%, pass max_loss={max_loss / 100:g}, or return per cent"
            )

    def loss_of(self, model: nn.Module) -> Loss:
        (floats, is_by_sample), (ours, _) = self._floats, self._scores(model)
        if len(ours) != len(floats):
            raise QuantizationError(
                f"choose_bits: evaluate gave {len(floats):,} scores and then {len(ours):,}; score the same samples"
            )
        losses = floats - ours
        return Loss(float(losses.mean()), float(losses.std()) / math.sqrt(len(losses)) if is_by_sample else 0.0)

    def _scores(self, model: nn.Module) -> tuple[Tensor, bool]:
        """Return them, and whether there is one for each sample."""
        with evaluating(model):
            given = self._evaluate(model)
        try:
            scores = torch.as_tensor(given, device="cpu", dtype=torch.float64).flatten()
        except (TypeError, ValueError, RuntimeError) as error:
            raise QuantizationError(
                f"choose_bits: evaluate must return a number, or one for each sample, not {type(given).__name__}"
            ) from error
        return torch.cat(from_all_ranks(scores)), len(scores) > 1
