"""Changes to a model's channels, which can be read with the weights as they are needed, or written in."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from qatkit.formats.pieces import Rows, row_pieces
from qatkit.run.folding import per_channel
from qatkit.support import scratch
from qatkit.tuning.smoothing.pairs import Pair


class Step(NamedTuple):
    """A change of one tensor along one axis.

    Attributes:
        how: floats are a factor for each channel. Integers are an order: for each place, the channel that comes there.
            Booleans ``[groups, size]`` are a rotation within each group of neighbours for which they are true.
    """

    name: str
    axis: int
    how: Tensor


Change = list[Step]
"""Steps that together leave the float model's function as it is."""


class ChannelFactors:
    """Called with a tensor's name, it returns the float model's tensor with its changes in it. It starts with none.

    Attributes:
        by_tensor: by the name of a tensor and an axis, how each of its steps changes it.
        names: the name of each of the model's tensors.
    """

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        read: Callable[[str], Tensor],
        device: torch.device,
        tables: Collection[str] = (),
    ) -> None:
        """``tensors`` are the model's own, and ``read`` gives their values before any change. ``device`` computes.

        The ``tables`` are large, and change only within each row.
        """
        self.tensors, self.read, self.device, self.tables = tensors, read, device, tables
        self.names = {tensor: name for name, tensor in tensors.items()}
        self.by_tensor = defaultdict[str, dict[int, list[Tensor]]](dict)
        self._on_disk: dict[str, Tensor] = {}

    def __call__(self, name: str) -> Tensor:
        """A changed matrix comes in at least float32, to be rounded only once. A vector or a table keeps its type."""
        if name not in self.by_tensor:
            return self.read(name)
        if name not in self.tables:
            return self.exact(name) if self.tensors[name].dim() > 1 else self.exact(name).to(self.read(name))
        if name not in self._on_disk:
            table = scratch.zeros(self.tensors[name].shape, self.tensors[name].dtype)
            for some in row_pieces(table.shape):
                table[some] = self.exact(name, some).to("cpu", table.dtype)
            self._on_disk[name] = table
        return self._on_disk[name]

    def exact(self, name: str, some: Rows | None = None) -> Tensor:
        """Return a tensor, or some rows of a table, on the device and in at least float32."""
        stored = self.read(name) if some is None else self.read(name)[some]
        values = stored.to(self.device, torch.promote_types(stored.dtype, torch.float32))
        for axis, steps in sorted(self.by_tensor.get(name, {}).items()):  # In any other order, the last bits differ.
            values = changed(values, axis, steps)
        return values

    def along(self, name: str, axis: int) -> list[Tensor]:
        return self.by_tensor.get(name, {}).get(axis, [])

    def storable(self, factors: Tensor, sources: list[str]) -> Tensor:
        """Return the nearest factors to divide these tensors by. Matrices come in float32, so only vectors matter."""
        tensors = [self(name) if self.tensors[name].dim() == 1 else self.tensors[name] for name in sources]
        return exact_in_half(factors, tensors if any(tensor.dim() == 1 for tensor in tensors) else [])

    def add(self, pair: Pair, factors: Tensor) -> None:
        """Divide the pair's sources by a factor for each channel, and multiply its sinks by it."""
        factors = factors.to(self.device)
        self.take(Step(self.names[tensor], axis, 1 / factors) for tensor, axis in pair.sources)
        self.take(Step(self.names[sink.tensor], sink.axis, sink.per_input(factors)) for sink in pair.sinks)

    def take(self, change: Iterable[Step]) -> None:
        for name, axis, how in change:
            how, axis = how.to(self.device), axis % self.tensors[name].dim()
            steps = self.along(name, axis)
            merges = steps and how.is_floating_point() and steps[-1].is_floating_point()
            self.by_tensor[name][axis] = [*steps[:-1], how * steps[-1]] if merges else [*steps, how]
            self._on_disk.pop(name, None)

    def then(self, change: Iterable[Step]) -> "ChannelFactors":
        """Return a copy that has one more change."""
        other = ChannelFactors(self.tensors, self.read, self.device, self.tables)
        other.by_tensor.update({name: dict(axes) for name, axes in self.by_tensor.items()})
        other._on_disk = dict(self._on_disk)
        other.take(change)
        return other

    def write(self, tensors: Iterable[Tensor]) -> None:
        """Give these tensors of the model their changed values. ``read`` must not depend on the present ones."""
        for tensor in tensors:
            tensor.copy_(self(self.names[tensor]))

    def state(self) -> dict[str, Tensor]:
        axes = ((name, axis, steps) for name, own in self.by_tensor.items() for axis, steps in own.items())
        return state_of(Step(name, axis, how) for name, axis, steps in axes for how in steps)


def state_of(change: Iterable[Step]) -> dict[str, Tensor]:
    """Return steps as checkpoints store them, under "name/axis". Each later step on that axis has one more "+"."""
    state: dict[str, Tensor] = {}
    for name, axis, how in change:
        key = f"{name}/{axis}"
        while key in state:
            key += "+"
        state[key] = how.to("cpu", copy=True)
    return state


def change_in(state: Mapping[str, Tensor]) -> Change:
    keys = ((key, *key.rstrip("+").rpartition("/")) for key in sorted(state))
    return [Step(name, int(axis), state[key]) for key, name, _, axis in keys]


def changed(tensor: Tensor, axis: int, steps: Iterable[Tensor], *, opposite: bool = False) -> Tensor:
    """Apply steps along an axis. The ``opposite`` is for the inputs and gradients that meet such weights."""
    for how in steps:
        if how.is_floating_point():
            tensor = multiplied(tensor, axis, 1 / how if opposite else how)
        elif how.dtype != torch.bool:
            tensor = tensor.index_select(axis, how)
        else:
            groups = tensor.movedim(axis, -1).unflatten(-1, how.shape)
            rotated = groups @ _rotation(how.shape[1]).to(tensor.device, tensor.dtype)
            tensor = rotated.where(how, groups).flatten(-2).movedim(-1, axis).contiguous()
    return tensor


@functools.cache
def _rotation(size: int) -> Tensor:
    """Return a Hadamard matrix with random signs, as in QuaRot (Ashkboos et al., 2024). Checkpoints rely on its values.

    Hartley's matrix stands in for the odd part of the size. It too spreads any one channel over all of them.
    """
    places = torch.arange(size // (size & -size), dtype=torch.float64, device="cpu")
    angles = 2 * math.pi / len(places) * places.outer(places)
    matrix = angles.cos() + angles.sin()
    while len(matrix) < size:
        matrix = torch.kron(matrix, matrix.new_tensor([[1, 1], [1, -1]]))
    signs = torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
    return signs * matrix / math.sqrt(size)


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
