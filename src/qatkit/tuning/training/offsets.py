"""Adam on what can still train once a language model's codes are fixed: its scales, norms and biases."""

from collections.abc import Container

import torch
from torch import Tensor

from qatkit.models.weights import WeightSource
from qatkit.support.collectives import average_over_ranks
from qatkit.tuning.pruning import Pruned
from qatkit.tuning.training.optimizer import adam_state, load_adam, new_adam
from qatkit.tuning.walker import Walker

_RATE = 0.006  # A relative change, times the share of a grid that one step is.
_WARM_UP_STEPS = 4


class OffsetOptimizer:
    """Trains offsets from the parameters, so that those need not be written to. The offsets lie where they do.

    Attributes:
        offsets: by the name of a rounded weight, the logarithm of a factor on each of its scales. For a norm or a
            bias, what is added to it.
    """

    def __init__(
        self, walker: Walker, rounded: Container[str], floats: WeightSource, steps: int, pruned: Pruned
    ) -> None:
        self.walker, self.steps, self.pruned, weights = walker, steps, pruned, walker.weights
        names = [name for layers in walker.layers for name in layers if name in rounded]
        shares = {name: 2.0 ** -weights.quantizers[name].format.bits for name in names}
        typical = sum(shares.values()) / max(len(shares), 1)
        self.offsets = {name: torch.zeros_like(weights.quantizers[name].learned) for name in names}  # type: ignore[arg-type]
        self.rates = [_RATE * share for share in shares.values()]
        for name, vector in weights.parameters.items():
            if vector.dim() == 1 and vector.requires_grad:
                self.offsets[name] = torch.zeros_like(vector, dtype=torch.float32)
                self.rates.append(_RATE * typical * float(floats(name).abs().float().cpu().median()))
        self.adam = new_adam([{"params": [offset.requires_grad_()]} for offset in self.offsets.values()])

    def state(self) -> dict[str, Tensor]:
        return adam_state(self.adam)

    def load(self, offsets: dict[str, Tensor], state: dict[str, Tensor]) -> None:
        for name, offset in offsets.items():
            self.offsets[name].copy_(offset)
        load_adam(self.adam, state)

    def step(self, step: int) -> None:
        """Descend the gradients, averaged over all ranks. The rates rise briefly, then fall in a straight line."""
        for name, offset in self.offsets.items():
            if offset.grad is None:
                continue
            gradient = offset.grad.nan_to_num_(0, 0, 0)
            if gradient.dim() == 1 and (vector := self.walker.weights.parameters[name]) in self.pruned:
                gradient.masked_fill_(self.pruned[vector], 0)
            shared = gradient.to(self.walker.device)
            average_over_ranks([shared])
            gradient.copy_(shared)
        share = min((step + 1) / _WARM_UP_STEPS, 1) * (1 - step / self.steps)
        for group, rate in zip(self.adam.param_groups, self.rates, strict=True):
            group["lr"] = rate * share
        self.adam.step()
        self.adam.zero_grad()
