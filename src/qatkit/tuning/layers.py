"""A weighted op as a product of matrices, with a sample of the rows that it multiplies."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qatkit.graph.calls import ROLES, Call
from qatkit.graph.engine import Engine
from qatkit.graph.inputs import Inputs
from qatkit.graph.plan import Site
from qatkit.kernels import Grid
from qatkit.tuning.batches import FloatRun, run_batch

_LEAST_ROWS, _ROWS_PER_INPUT = 8192, 4
_SAMPLE_BYTES = 1 << 30  # The most that one pass over the batches gathers, unless one layer needs more.


class Layer:
    """The uses of one weight parameter. Its matrices are ``[groups, outputs, inputs]``.

    Attributes:
        biases: by the name of each site that uses the weight, the parameter that is its bias, if there is one.
        rows: ``[groups, n, inputs]``, drawn evenly from all that the weight multiplied in the float model.
    """

    def __init__(self, site: Site, weight: Tensor, groups: int) -> None:
        self.site, self.weight, self.groups = site, weight, groups
        self.biases: dict[str, Tensor | None] = {}
        self.inputs = weight.numel() // weight.shape[site.axis]
        self.capacity = max(_LEAST_ROWS, _ROWS_PER_INPUT * self.inputs)
        self.rows = torch.empty(groups, 0, self.inputs, device=weight.device)
        self._keys = torch.empty(0)
        self._random = torch.Generator().manual_seed(0)

    def as_matrices(self, like_weight: Tensor) -> Tensor:
        whole = like_weight.expand(self.weight.shape)
        return whole.movedim(self.site.axis, 0).reshape(self.groups, -1, self.inputs)

    def as_weight(self, matrices: Tensor) -> Tensor:
        return matrices.reshape(self.weight.movedim(self.site.axis, 0).shape).movedim(0, self.site.axis)

    def sample(self, call: Call) -> None:
        """Give each row a random key and keep those with the least, which is a uniform sample of the stream."""
        x = call.get(ROLES[call.kind].input)
        windows = _windows(x, call) if call.kind == "conv" else x.reshape(-1, self.inputs)
        places = windows.shape[: windows.dim() - (self.weight.dim() - 1)]
        keys = torch.cat([self._keys, torch.rand(math.prod(places), generator=self._random)])
        kept = keys.topk(min(self.capacity, len(keys)), largest=False, sorted=False).indices.sort().values
        old, new = kept[kept < len(self._keys)], kept[kept >= len(self._keys)] - len(self._keys)
        fresh = windows[torch.unravel_index(new.to(x.device), places)].reshape(len(new), self.groups, self.inputs)
        fresh = fresh.float().nan_to_num(0, 0, 0).transpose(0, 1)
        self.rows, self._keys = torch.cat([self.rows[:, old.to(x.device)], fresh], dim=1), keys[kept]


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


class _Sampling(FloatRun):
    """Adds the layers that it meets to ``layers``, and samples those in ``wanted``."""

    def __init__(self, engine: Engine, layers: dict[str, Layer], wanted: set[str]) -> None:
        super().__init__(engine)
        self.layers, self.wanted = layers, wanted

    def weighted(self, site: Site, call: Call, input_grid: Grid | None) -> Any:
        name = site.weights[0] or ""
        if site.kind in ("conv", "linear", "matmul", "addmm") and self.engine.quantizers[name].enabled:
            weight, bias = call.get(ROLES[site.kind].weight), call.get(ROLES[site.kind].bias)
            if isinstance(weight, nn.Parameter):
                if name not in self.layers:
                    self.layers[name] = Layer(site, weight, call.option(6, "groups", 1) if site.kind == "conv" else 1)
                layer = self.layers[name]
                plain = isinstance(bias, nn.Parameter) and bias.shape == (weight.shape[site.axis],)
                layer.biases[site.name] = bias if plain and not {"alpha", "beta"} & call.kwargs.keys() else None
                if name in self.wanted and site.axis == layer.site.axis:
                    layer.sample(call)
        return call.run()


def sampled_layers(engine: Engine, batches: list[Inputs]) -> tuple[int, Iterator[Layer]]:
    """Return how many layers there are, and them in turn. Each loses its rows when the next is asked for."""
    layers: dict[str, Layer] = {}

    def run(some: list[Inputs], wanted: list[str]) -> None:
        with engine.running(lambda e, _: _Sampling(e, layers, set(wanted))):
            for index, inputs in enumerate(some):
                run_batch(engine.root, inputs.copied(), index)

    def in_turn() -> Iterator[Layer]:
        done: set[str] = set()
        while pending := [name for name in layers if name not in done]:
            sizes = torch.tensor([4 * layers[n].groups * layers[n].inputs * layers[n].capacity for n in pending])
            wanted = pending[: max(1, int((sizes.cumsum(0) <= _SAMPLE_BYTES).sum()))]
            run(batches, wanted)
            done.update(wanted)
            for layer in (layers[name] for name in wanted if layers[name].rows.numel()):
                yield layer
                layer.rows = layer.rows.new_empty(0)

    run(batches[:1], [])
    return len(layers), in_turn()
