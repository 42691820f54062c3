"""A language model's weights during tuning: the rounded ones in a store, and what training has added to them."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatkit import kernels
from qatkit.kernels import Grid
from qatkit.models.store import RoundedStore
from qatkit.models.weights import LazyTable, WeightSource
from qatkit.quantizers.scale_search import Rounded
from qatkit.support import scratch
from qatkit.support.store import Tensors
from qatkit.tuning.pruning import Pruned
from qatkit.tuning.training.optimizer import Optimizer
from qatkit.tuning.walker import Walker

LEVELS = "/levels"


class Rates(NamedTuple):
    """Adam's peak rates.

    Attributes:
        scales: a relative change, times the share of a grid that one step is. Norms and biases follow it.
        levels: in steps of the grid. With 0, the codes stay as they are.
    """

    scales: float
    levels: float = 0


@dataclass(frozen=True)
class TunedWeights:
    """One state of the weights. Called with a parameter's name, it is a weight source with gradients to the offsets.

    Attributes:
        floats: the parameters as they are before rounding and training.
        rounded: by the name of each rounded weight, the store that has it.
        offsets: by such a name, the logarithm of a factor on each scale. With ``LEVELS`` after the name, what is added
            to each level before it is rounded again. For a norm or a bias, what is added to that.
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
        """Return a rounded weight with its offsets. The gradient passes straight through the rounding."""
        (levels, scales), device = self.rounded[name].get(name), self.walker.device
        quantizer = self.walker.weights.quantizers[name]
        if name in self.offsets:
            scales = scales.to(device).moved(self.offsets[name].to(device), quantizer.blocks.mantissa)
        if name + LEVELS in self.offsets:
            latent = self.offsets[name + LEVELS] + levels.to(device).float()
            grid = Grid(latent.new_ones(()), None, quantizer.qmin, quantizer.qmax, levels=quantizer.number.levels)
            levels = kernels.fake_quantize(latent, grid._replace(inside="all"))
        return Rounded(levels, scales)

    def values(self, rounded: Rounded) -> Tensor:
        return rounded.scales.to(self.walker.device).values(rounded.levels.to(self.walker.device))

    def trainable(
        self, matrices: list[str], vectors: list[str], rates: Rates, steps: int, pruned: Pruned
    ) -> tuple["TunedWeights", Optimizer]:
        """Return the same state with offsets on these parameters that train, and what trains them.

        The offsets on scales lie where their parameters do, even on disk.
        """
        weights, device, offsets, masks = self.walker.weights, self.walker.device, dict[str, Tensor](), Pruned()
        peaks = {name: rates.scales * 2.0 ** -weights.quantizers[name].format.bits for name in matrices}
        typical = sum(peaks.values()) / max(len(peaks), 1)
        for name in matrices:
            quantizer, zeros = weights.quantizers[name], pruned.get(weights.parameters[name])
            assert quantizer.learned is not None
            offsets[name] = scratch.zeros_like(quantizer.learned)
            if rates.levels and quantizer.format.bits < 8:
                offsets[name + LEVELS] = moves = torch.zeros(self.rounded[name].get(name).levels.shape, device=device)
                peaks[name + LEVELS] = rates.levels * (quantizer.qmax - quantizer.qmin) / (2**quantizer.format.bits - 1)
                masks |= {} if zeros is None else {moves: quantizer.as_rows(zeros).to(device)}
        for name in vectors:
            vector = weights.parameters[name]
            offsets[name] = torch.zeros_like(vector, dtype=torch.float32).add_(self.offsets.get(name, 0))
            peaks[name] = typical * float(self.floats(name).abs().float().cpu().median())
            masks |= {offsets[name]: pruned[vector]} if vector in pruned else {}
        by_tensor = {offsets[name].requires_grad_(): rate for name, rate in peaks.items()}
        return replace(self, offsets=self.offsets | offsets), Optimizer(by_tensor, steps, masks, device)
