"""A weighted op as a product of matrices, and a sample of the rows that it multiplies."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qatkit.plan import Site
from qatkit.recording.calls import ROLES, Call

_LEAST_ROWS, _ROWS_PER_INPUT = 8192, 4


@dataclass(eq=False)
class Layer:
    """The uses of one weight parameter. Its matrices are ``[groups, outputs, inputs]``.

    Attributes:
        biases: for each use in one run, the parameter that is its bias, if there is one.
    """

    name: str
    site: Site
    weight: Tensor
    groups: int
    biases: list[Tensor | None] = field(default_factory=list)

    @property
    def inputs(self) -> int:
        return self.weight.numel() // self.weight.shape[self.site.axis]

    @property
    def most_rows(self) -> int:
        return max(_LEAST_ROWS, _ROWS_PER_INPUT * self.inputs)

    def as_matrices(self, like_weight: Tensor) -> Tensor:
        whole = like_weight.expand(self.weight.shape)
        return whole.movedim(self.site.axis, 0).reshape(self.groups, -1, self.inputs)

    def as_weight(self, matrices: Tensor) -> Tensor:
        return matrices.reshape(self.weight.movedim(self.site.axis, 0).shape).movedim(0, self.site.axis)


class Sample:
    """Rows drawn evenly from a stream of a layer's calls. Streams of the same shapes give the same places.

    Each row gets a random key, and those with the least keys are kept.
    """

    def __init__(self, layer: Layer) -> None:
        self.layer, self.keys = layer, torch.empty(0, dtype=torch.float64, device="cpu")
        self._rows = torch.empty(layer.most_rows, layer.groups, layer.inputs, device=layer.weight.device)
        self._arrivals, self._arrived = torch.zeros(layer.most_rows, dtype=torch.int64, device="cpu"), 0
        self._random = torch.Generator().manual_seed(0)

    @property
    def rows(self) -> Tensor:
        """``[groups, n, inputs]``, in the order in which they came."""
        return self._rows[self._arrivals[: len(self.keys)].argsort().to(self._rows.device)].transpose(0, 1)

    def add(self, call: Call) -> None:
        layer, x, held = self.layer, call.get(ROLES[call.kind].input), len(self.keys)
        windows = _windows(x, call) if call.kind == "conv" else x.reshape(-1, layer.inputs)
        places = windows.shape[: windows.dim() - (layer.weight.dim() - 1)]
        drawn = torch.rand(math.prod(places), generator=self._random, dtype=torch.float64, device="cpu")
        keys = torch.cat([self.keys, drawn])
        count, kept = min(layer.most_rows, len(keys)), torch.zeros_like(keys, dtype=torch.bool)
        kept[keys.topk(count, largest=False, sorted=False).indices] = True
        slots, new = (
            (~kept[:count] | (torch.arange(count, device="cpu") >= held)).nonzero()[:, 0],
            kept[held:].nonzero()[:, 0],
        )
        fresh = windows[torch.unravel_index(new.to(x.device), places)].reshape(len(new), layer.groups, layer.inputs)
        self._rows[slots.to(x.device)] = fresh.float().nan_to_num(0, 0, 0)
        self._arrivals[slots] = self._arrived + new
        self._arrived += len(drawn)
        self.keys = keys[:count].index_copy(0, slots, drawn[new])


def _windows(x: Tensor, call: Call) -> Tensor:
    """Return a view of a convolution's input as ``[batch, *positions, channels, *kernel]``."""
    kernel = call.get(ROLES["conv"].weight).shape[2:]

    def per_axis(value: Any) -> list[int]:
        values = list(value) if isinstance(value, tuple | list) else [value]
        return values * (len(kernel) // len(values))

    strides, dilations = per_axis(call.option(3, "stride", 1)), per_axis(call.option(5, "dilation", 1))
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    padding = call.option(4, "padding", 0)
    if padding == "same":
        margins = [((span - 1) // 2, span // 2) for span in spans]
    else:
        margins = [(side, side) for side in per_axis(0 if padding == "valid" else padding)]
    x = F.pad(x if x.dim() > len(kernel) + 1 else x[None], [side for pair in reversed(margins) for side in pair])
    for axis, (span, stride, dilation) in enumerate(zip(spans, strides, dilations, strict=True), 2):
        x = x.unfold(axis, span, stride)[..., ::dilation]
    return x.movedim(1, len(kernel) + 1)
