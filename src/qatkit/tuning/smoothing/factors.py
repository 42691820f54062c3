"""Moving a factor for each channel from a layer's inputs into its weight, which leaves the float model as it is.

An outlier channel sets the scale of its whole token, and an error in its weights costs the most. Both call for the
factor √(RMS of the input / RMS of the weights), as in SmoothQuant (Xiao et al., 2023) and QuIP (Chee et al., 2023).
"""

from collections import defaultdict

import torch
from torch import Tensor

from qatkit.recording.inputs import Inputs
from qatkit.recording.record import record
from qatkit.run.folding import per_channel
from qatkit.support.collectives import average_over_ranks
from qatkit.tuning.blockwise.stack import Stack
from qatkit.tuning.smoothing.pairs import Pair, find_pairs

_BATCHES, _REACH = 4, 32.0


class Smoothed:
    """The float model's weights by name, with the factors in them. Without ``batches`` there are none.

    Attributes:
        factors: by the name of a tensor, the factors along each axis.
    """

    def __init__(self, stack: Stack, batches: list[Inputs] | None = None, names: set[str] | None = None) -> None:
        """``names`` are the weights that will be rounded. No other matrix changes, nor a vector that is frozen."""
        self.stack, self.factors = stack, defaultdict[str, dict[int, Tensor]](dict)
        if not batches:
            return
        self._names = {parameter: name for name, parameter in stack.parameters.items()}
        energies = self._energies(batches[:_BATCHES])
        free = (names or set()) & energies.keys()
        short = batches[0].map(lambda tensor: tensor[:1, :3] if tensor.dim() == 2 else tensor)
        with stack.without_adapters():
            pairs = find_pairs(stack.model, record(stack.model, short, whole=False).nodes)
        for pair in pairs:
            tensors = [tensor for tensor, _ in (*pair.sources, *pair.sinks)]
            if all(self._names.get(t) in free or (t.dim() == 1 and t.requires_grad) for t in tensors):
                self._add(pair, energies[self._names[pair.sinks[0].tensor]])

    def __call__(self, name: str) -> Tensor:
        stored = self.stack.original(name)
        if name not in self.factors:
            return stored
        values = self.stack.here(stored)
        for axis, factors in sorted(self.factors[name].items()):  # In any other order, the last bits differ.
            values = values * per_channel(factors, values, axis)
        return values if stored.dim() > 1 else values.to(stored)

    def state(self) -> dict[str, Tensor]:
        return {
            f"{name}/{axis}": factors.clone() for name, axes in self.factors.items() for axis, factors in axes.items()
        }

    def load(self, state: dict[str, Tensor]) -> None:
        for key, factors in state.items():
            name, _, axis = key.rpartition("/")
            self._multiply(name, int(axis), factors)

    def _multiply(self, name: str, axis: int, factors: Tensor) -> None:
        axis %= self.stack.parameters[name].dim()
        self.factors[name][axis] = self.stack.here(factors) * self.factors[name].get(axis, 1)

    def _energies(self, batches: list[Inputs]) -> dict[str, Tensor]:
        stack, sums = self.stack, dict[str, Tensor]()

        def watch(name: str, x: Tensor, y: Tensor) -> None:
            sums[name] = sums.get(name, 0) + real @ x.flatten(0, -2).square()

        with stack.watching({name: layer for block in stack.layers for name, layer in block.items()}, watch):
            for inputs in batches:
                real = stack.real(inputs)
                stack.run(inputs, self)
        average_over_ranks(list(sums.values()))
        return sums

    def _add(self, pair: Pair, energy: Tensor) -> None:
        stack = self.stack
        columns = sum(stack.here(stack.original(self._names[w])).square().sum(axis) for w, axis in pair.sinks)
        if len(energy) != pair.channels:
            return
        ratios = (energy / columns).nan_to_num(0, 0, 0).cpu()
        factors = torch.where(ratios > 0, (ratios / ratios.median()).nan_to_num(1, 1) ** 0.25, 1).clamp(
            1 / _REACH, _REACH
        )
        if any(tensor.dim() == 1 and tensor.element_size() < 4 for tensor, _ in pair.sources):
            factors = _exact_in([stack.original(self._names[tensor]) for tensor, _ in pair.sources], factors)
        for tensor, axis in pair.sources:
            self._multiply(self._names[tensor], axis, 1 / self.stack.here(factors))
        for tensor, axis in pair.sinks:
            self._multiply(self._names[tensor], 1 - axis, factors)


def _exact_in(sources: list[Tensor], factors: Tensor) -> Tensor:
    """Return the nearest factors by which vectors of 16 bits can be divided without rounding."""
    if len(sources) > 1:
        return factors.log2().round().exp2()
    vector = sources[0].cpu()
    return (vector.float() / (vector.float() / factors).to(vector.dtype).float()).nan_to_num(1, 1, 1)
