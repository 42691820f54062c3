"""The factors that smoothing has chosen, which can be read with the weights as they are needed, or written in."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from qatkit.run.folding import per_channel
from qatkit.tuning.smoothing.pairs import Pair


class ChannelFactors:
    """Called with a tensor's name, it returns the float model's tensor with its factors in it. It starts with none.

    Attributes:
        by_tensor: by the name of a tensor, the factors along each axis.
        names: the name of each of the model's tensors.
    """

    def __init__(self, tensors: Mapping[str, Tensor], read: Callable[[str], Tensor], device: torch.device) -> None:
        """``tensors`` are the model's own, and ``read`` gives their values before smoothing. ``device`` computes."""
        self.tensors, self.read, self.device = tensors, read, device
        self.names = {tensor: name for name, tensor in tensors.items()}
        self.by_tensor = defaultdict[str, dict[int, Tensor]](dict)

    def __call__(self, name: str) -> Tensor:
        """A matrix with factors comes in at least float32, to be rounded only once. A vector keeps its type."""
        stored = self.read(name)
        if name not in self.by_tensor:
            return stored
        values = stored.to(self.device, torch.promote_types(stored.dtype, torch.float32))
        for axis, factors in sorted(self.by_tensor[name].items()):  # In any other order, the last bits differ.
            values = multiplied(values, axis, factors)
        return values if stored.dim() > 1 else values.to(stored)

    def add(self, pair: Pair, factors: Tensor) -> None:
        """Divide the pair's sources by a factor for each channel, and multiply its sinks by it."""
        factors = factors.to(self.device)
        for tensor, axis in pair.sources:
            self._multiply(self.names[tensor], axis, 1 / factors)
        for sink in pair.sinks:
            self._multiply(self.names[sink.tensor], sink.axis, sink.per_input(factors))

    def write(self, tensors: Iterable[Tensor]) -> None:
        """Give these tensors of the model their smoothed values. ``read`` must not depend on the present ones."""
        for tensor in tensors:
            tensor.copy_(self(self.names[tensor]))

    def state(self) -> dict[str, Tensor]:
        """Return the factors under keys of the form "name/axis", which the command's checkpoints store."""
        return {f"{name}/{axis}": f.clone() for name, axes in self.by_tensor.items() for axis, f in axes.items()}

    def load(self, state: dict[str, Tensor]) -> None:
        for key, factors in state.items():
            name, _, axis = key.rpartition("/")
            self._multiply(name, int(axis), factors.to(self.device))

    def _multiply(self, name: str, axis: int, factors: Tensor) -> None:
        axis %= self.tensors[name].dim()
        self.by_tensor[name][axis] = factors * self.by_tensor[name].get(axis, 1)


def multiplied(tensor: Tensor, axis: int, factors: Tensor) -> Tensor:
    """Multiply along an axis. A grouped convolution has more inputs than its weight's axis is long: one run a group."""
    if len(factors) == tensor.shape[axis]:
        return tensor * per_channel(factors, tensor, axis)
    by_group = factors.view(-1, tensor.shape[1])
    by_output = by_group.repeat_interleave(len(tensor) // len(by_group), 0)
    return tensor * by_output.view(*by_output.shape, *[1] * (tensor.dim() - 2))


def exact_in_half(factors: Tensor, tensors: list[Tensor]) -> Tensor:
    """Return the nearest factors that round none of these tensors, where they have 16 bits.

    Several tensors need powers of two. A single vector can be divided by whatever takes it to another 16-bit value.
    """
    if all(tensor.element_size() >= 4 for tensor in tensors):
        return factors
    if len(tensors) > 1:
        return factors.log2().round().exp2()
    vector = tensors[0].to(factors.device)
    return (vector.float() / (vector.float() / factors).to(vector.dtype).float()).nan_to_num(1, 1, 1)
