"""A language model's weights during tuning: the rounded ones in a store, and what training has added to them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from qatkit.models.store import RoundedStore
from qatkit.models.weights import LazyTable, WeightSource
from qatkit.quantizers.scale_search import Rounded
from qatkit.support import scratch
from qatkit.support.store import Tensors
from qatkit.tuning.pruning import Pruned
from qatkit.tuning.training.optimizer import Optimizer
from qatkit.tuning.walker import Walker

_RATE = 0.006  # A relative change, times the share of a grid that one step is.


@dataclass(frozen=True)
class TunedWeights:
    """One state of the weights. Called with a parameter's name, it is a weight source with gradients to the offsets.

    Attributes:
        floats: the parameters as they are before rounding and training.
        rounded: by the name of each rounded weight, the store that has it.
        offsets: by such a name, the logarithm of a factor on each scale. For a norm or a bias, what is added to that.
    """

    walker: Walker
    floats: WeightSource
    rounded: dict[str, RoundedStore]
    offsets: Tensors

    def __call__(self, name: str) -> Any:
        weights = self.walker.weights
        if name in self.rounded and name in weights.tables:
            table = self.rounded[name].get(name)
            return LazyTable(lambda ids: self.values(table.rows(ids)), table.levels.shape, table.levels.device)
        if name in self.rounded:
            return weights.quantizers[name].from_rows(self.values(self.codes(name)))
        if name in weights.quantizers:
            return weights.quantized(name)
        stored = self.floats(name)
        if name not in self.offsets:
            return stored
        exact = stored.float() + self.offsets[name].to(stored.device)
        return exact.detach().to(stored.dtype).float() + (exact - exact.detach())

    def codes(self, name: str) -> Rounded:
        """Return a rounded weight with the offsets on its scales."""
        levels, scales = self.rounded[name].get(name)
        if name in self.offsets:
            device, mantissa = self.walker.device, self.walker.weights.quantizers[name].blocks.mantissa
            scales = scales.to(device).moved(self.offsets[name].to(device), mantissa)
        return Rounded(levels, scales)

    def values(self, rounded: Rounded) -> Tensor:
        return rounded.scales.to(self.walker.device).values(rounded.levels.to(self.walker.device))

    def trainable(self, vectors: Iterable[str], steps: int, pruned: Pruned) -> tuple["TunedWeights", Optimizer]:
        """Return it with offsets of zero, which lie where their parameters do, even on disk, and what trains them."""
        weights, masks = self.walker.weights, Pruned()
        names = [name for layers in self.walker.layers for name in layers if name in self.rounded]
        rates = {name: _RATE * 2.0 ** -weights.quantizers[name].format.bits for name in names}
        offsets = {name: scratch.zeros_like(weights.quantizers[name].learned) for name in names}  # type: ignore[arg-type]
        typical = sum(rates.values()) / max(len(rates), 1)
        for name in vectors:
            vector = weights.parameters[name]
            offsets[name] = torch.zeros_like(vector, dtype=torch.float32)
            rates[name] = typical * float(self.floats(name).abs().float().cpu().median())
            masks |= {offsets[name]: pruned[vector]} if vector in pruned else {}
        by_tensor = {offsets[name].requires_grad_(): rate for name, rate in rates.items()}
        return replace(self, offsets=offsets), Optimizer(by_tensor, steps, masks, self.walker.device)
