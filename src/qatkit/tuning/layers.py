"""A weighted op as a product of matrices, and a sample of the rows that it multiplies."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qatkit.kernels import Grid
from qatkit.models.adapters import lora_layers
from qatkit.models.reference import own_tensors, plain_name
from qatkit.plan import Site
from qatkit.recording.calls import ROLES, Call
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine
from qatkit.run.observing import Observe
from qatkit.run.padding import real_rows
from qatkit.tuning.batches import run_batches
from qatkit.tuning.pruning import masked_layers

PRODUCTS = ("conv", "linear", "matmul", "addmm")
"""The kinds of op that are rounded. Another may share such a layer's weight, as a tied embedding does."""

_USUAL_ROWS, _ROWS_PER_INPUT, _FEWEST_ROWS = 8192, 4, 64
_SAMPLE, _WIDE_SAMPLE = 1 << 28, 1 << 25  # In elements.
_VOCABULARY, _OUTPUTS_PER_INPUT = 16000, 8  # A layer with more outputs than either is worked on in chunks.
_MOST_CHUNKS, _LEAST_CHUNK = 8, 1 << 20
_WIDEST, _SPAN, _INPUTS_PER_OUTPUT = 5120, 1024, 4


@dataclass(eq=False)
class Layer:
    """The uses of one weight parameter. Its matrices are ``[groups, outputs, inputs]``.

    Attributes:
        stored: the parameter. ``weight`` is the same, or that plus LoRA's adapters, or that under a pruning mask.
        biases: for each use in one run, the parameter that is its bias, if there is one.
        takes_tokens: whether it is a product over the positions of a sequence.
    """

    name: str
    site: Site
    weight: Tensor
    stored: Tensor
    groups: int
    biases: list[Tensor | None] = field(default_factory=list)
    takes_tokens: bool = False

    @property
    def inputs(self) -> int:
        return self.weight.numel() // self.weight.shape[self.site.axis]

    @property
    def outputs(self) -> int:
        return self.weight.shape[self.site.axis] // self.groups

    @property
    def is_tall(self) -> bool:
        """Whether it has very many outputs, as a head over a vocabulary does."""
        return self.groups == 1 and self.outputs > min(_VOCABULARY, _OUTPUTS_PER_INPUT * self.inputs)

    @property
    def span(self) -> int:
        """How many inputs one Hessian covers: all of them, unless their square dwarfs the weight."""
        most = _INPUTS_PER_OUTPUT * self.outputs
        return self.inputs if self.inputs <= max(_WIDEST, most) else max(_SPAN, most)

    @property
    def most_rows(self) -> int:
        room = _SAMPLE
        if self.span < self.inputs:
            room = min(room, max(_WIDE_SAMPLE, _ROWS_PER_INPUT * self.weight.numel()))
        wanted = max(_USUAL_ROWS, _ROWS_PER_INPUT * self.inputs)
        return min(wanted, max(room // (self.groups * self.inputs), _FEWEST_ROWS))

    def write(self, weight: Tensor) -> None:
        if self.stored is self.weight:
            self.stored.copy_(weight)
        else:
            self.stored.copy_(self.stored.float() - self.weight.float() + weight)

    def chunks(self) -> list[slice]:
        """Cut the outputs of a tall layer, since rounding takes a dozen copies of what it works on."""
        if not self.is_tall:
            return [slice(None)]
        size = max(-(-self.outputs // _MOST_CHUNKS), -(-_LEAST_CHUNK // self.inputs))
        return [slice(start, start + size) for start in range(0, self.outputs, size)]

    def part(self, like_weight: Tensor, chunk: slice) -> Tensor:
        """Return a view of what a chunk of the outputs gets of a tensor that broadcasts to the weight."""
        axis = like_weight.dim() - self.weight.dim() + self.site.axis
        return (
            like_weight if axis < 0 or like_weight.shape[axis] == 1 else like_weight[(slice(None),) * axis + (chunk,)]
        )

    def as_matrices(self, weight: Tensor) -> Tensor:
        return weight.movedim(self.site.axis, 0).reshape(self.groups, -1, self.inputs)

    def as_weight(self, matrices: Tensor) -> Tensor:
        return matrices.reshape(-1, *self.weight.movedim(self.site.axis, 0).shape[1:]).movedim(0, self.site.axis)


def find_layers(engine: Engine, batches: list[Inputs]) -> list[Layer]:
    """Return the products with a quantized parameter that the first batch reaches, in order."""
    layers: dict[str, Layer] = {}
    adapted, masked = lora_layers(engine.root), masked_layers(engine.root)
    bases = {name: tensor for name, tensor in own_tensors(engine).items() if tensor in adapted}

    def note(site: Site, call: Call, input_grid: Grid | None) -> None:
        quantizer = engine.quantizers[site.weight] if site.kind in PRODUCTS and any(site.weights) else None
        if quantizer is None or not quantizer.rounds or quantizer.transform is not None:
            return
        name, weight, bias = site.weight, call.get(ROLES[site.kind].weight), call.get(ROLES[site.kind].bias)
        stored = weight if isinstance(weight, nn.Parameter) else bases.get(plain_name(name))
        stored = next((layer.weight_orig for layer in masked if layer.weight is weight), stored)
        if stored is not None:
            groups = call.option(6, "groups", 1) if site.kind == "conv" else 1
            plain = isinstance(bias, nn.Parameter) and bias.shape == (weight.shape[site.axis],)
            plain = plain and not {"alpha", "beta"} & call.kwargs.keys()
            layers.setdefault(name, Layer(name, site, weight, stored, groups)).biases.append(bias if plain else None)
            layers[name].takes_tokens = site.kind != "conv" and call.get(ROLES[site.kind].input).dim() > 2

    run_batches(engine, Observe(on_site=note), batches[:1])
    return list(layers.values())


class InputRows(NamedTuple):
    """The same places of a layer's input, as ``[groups, n, inputs]``, with and without the errors before it."""

    quantized: Tensor
    exact: Tensor

    def errors(self, values: Tensor, weights: Tensor, some: Tensor | slice = slice(None)) -> Tensor:
        """Return how far ``some`` outputs are from the float model's, with ``values`` in place of its ``weights``."""
        return self.quantized[:, some] @ values.mT - self.exact[:, some] @ weights.mT


class InputSample:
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

    def add(self, call: Call, masks: list[Tensor]) -> None:
        """Padding is left out. It has set no range, and making up for its large errors would harm the rest."""
        layer, x, held = self.layer, call.get(ROLES[call.kind].input), len(self.keys)
        if call.kind != "conv" and (real := real_rows(masks, x)) is not None:
            x = x[real]
        windows = windows_of(x, call) if call.kind == "conv" else x.reshape(-1, layer.inputs)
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
        self._rows[slots.to(self._rows.device)] = fresh.to(self._rows).nan_to_num_(0, 0, 0)
        self._arrivals[slots] = self._arrived + new
        self._arrived += len(drawn)
        self.keys = keys[:count].index_copy(0, slots, drawn[new])


def windows_of(x: Tensor, call: Call) -> Tensor:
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
